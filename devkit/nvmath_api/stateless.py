"""`matmul`: a product that is executed once."""

from dataclasses import replace
from typing import Any

from ..runtime.arrays import ArrayLike
from ..runtime.device.driver import StreamLike
from .algorithms import Algorithm
from .enums import MatmulEpilog
from .kernels import Choice
from .operands import EpilogInputs, Number, Qualifiers
from .options import (
    Fields,
    MatmulOptions,
    MatmulPlanPreferences,
    MatmulQuantizationScales,
    as_options,
)
from .stateful import Matmul


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    /,
    c: ArrayLike | None = None,
    *,
    alpha: Number | None = None,
    beta: Number | None = None,
    epilog: MatmulEpilog | int | None = None,
    epilog_inputs: EpilogInputs | None = None,
    qualifiers: Qualifiers | None = None,
    quantization_scales: MatmulQuantizationScales | Fields | None = None,
    options: MatmulOptions | Fields | None = None,
    preferences: MatmulPlanPreferences | Fields | None = None,
    algorithm: Algorithm | None = None,
    stream: StreamLike | None = None,
) -> Any:
    """Compute epilog(alpha a @ b + beta c).

    Args:
        a: A matrix (M, K), a batch of them or a vector, from NumPy, Numba, CuPy or torch.
        b: A matrix (K, N), a batch of them or a vector, of a's dtype. FP8 types may differ.
        c: An array of two or more axes that broadcasts to (..., M, N).
        alpha: The factor of a @ b. The default is 1.
        beta: The factor of `c`, which `c` requires.
        epilog: The `MatmulEpilog` that follows the product.
        epilog_inputs: The epilog's arrays, such as "bias", by name.
        qualifiers: Three records of `matrix_qualifiers_dtype`, which can conjugate `a` and `b`.
        quantization_scales: A `MatmulQuantizationScales` or a dictionary, which FP8 requires.
        options: A `MatmulOptions`, or a dictionary of its fields.
        preferences: A `MatmulPlanPreferences`, or a dictionary of its fields.
        algorithm: An `Algorithm` from the plan of a similar product.
        stream: The stream to work on. The default is that of the operands.

    Returns:
        A new array of a's kind, or `c` with the option `inplace`. If there are auxiliary outputs,
        it returns a pair of that and a dictionary of them.

    Raises:
        ValueError: The shapes, dtypes, devices, scales or options do not fit each other.
        TypeError: An argument is of the wrong kind.

    Example:
        y = matmul(w, x, epilog=MatmulEpilog.GELU_BIAS, epilog_inputs={"bias": bias})
    """
    wanted = as_options(MatmulPlanPreferences, "preferences", preferences)
    with Matmul(
        a,
        b,
        c,
        alpha=alpha,
        beta=beta,
        qualifiers=qualifiers,
        quantization_scales=quantization_scales,
        options=options,
    ) as product:
        masks = "reduction_scheme_mask", "numerical_impl_mask"
        is_free = all(getattr(wanted, m) == getattr(MatmulPlanPreferences, m) for m in masks)
        if is_free and algorithm is None:  # The plan's first algorithm would be the default one.
            operands, recipe = product._with_epilog(wanted, epilog, epilog_inputs)
            return product._run(operands, recipe, Choice(), stream)
        product.plan(
            preferences=replace(wanted, limit=1),
            algorithms=None if algorithm is None else [algorithm],
            epilog=epilog,
            epilog_inputs=epilog_inputs,
        )
        return product.execute(stream=stream)
