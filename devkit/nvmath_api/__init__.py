"""The matmul of `nvmath.linalg.advanced`, by its own names, on devkit's kernels."""

from . import helpers
from .algorithms import Algorithm, AlgorithmCapabilities
from .enums import (
    ComputeType,
    CudaDataType,
    MatmulComputeType,
    MatmulEpilog,
    MatmulInnerShape,
    MatmulNumericalImplFlags,
    MatmulReductionScheme,
)
from .errors import InvalidMatmulState
from .options import (
    MatmulEpilogPreferences,
    MatmulOptions,
    MatmulPlanPreferences,
    MatmulQuantizationScales,
    matrix_qualifiers_dtype,
)
from .stateful import Matmul
from .stateless import matmul

__all__ = [
    "Algorithm",
    "AlgorithmCapabilities",
    "ComputeType",
    "CudaDataType",
    "InvalidMatmulState",
    "Matmul",
    "MatmulComputeType",
    "MatmulEpilog",
    "MatmulEpilogPreferences",
    "MatmulInnerShape",
    "MatmulNumericalImplFlags",
    "MatmulOptions",
    "MatmulPlanPreferences",
    "MatmulQuantizationScales",
    "MatmulReductionScheme",
    "helpers",
    "matmul",
    "matrix_qualifiers_dtype",
]
