"""The matmul of `nvmath.linalg.advanced`, by its own names, on devkit's kernels."""

from .enums import (
    ComputeType,
    CudaDataType,
    MatmulEpilog,
    MatmulInnerShape,
    MatmulNumericalImplFlags,
    MatmulReductionScheme,
)
from .options import (
    MatmulEpilogPreferences,
    MatmulOptions,
    MatmulPlanPreferences,
    MatmulQuantizationScales,
    matrix_qualifiers_dtype,
)
from .stateful import InvalidMatmulState, Matmul, matmul

__all__ = [
    "ComputeType",
    "CudaDataType",
    "InvalidMatmulState",
    "Matmul",
    "MatmulEpilog",
    "MatmulEpilogPreferences",
    "MatmulInnerShape",
    "MatmulNumericalImplFlags",
    "MatmulOptions",
    "MatmulPlanPreferences",
    "MatmulQuantizationScales",
    "MatmulReductionScheme",
    "matmul",
    "matrix_qualifiers_dtype",
]
