"""`Operands`: every array and number of a product, which is all that may change after planning."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, SupportsComplex, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from ..gemm.scaling import as_int32
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from .errors import OperandError
from .options import Fields, MatmulQuantizationScales, Scale, as_options, matrix_qualifiers_dtype

Number = complex | SupportsFloat | SupportsComplex
EpilogInputs = Mapping[str, Scale | None]
Qualifiers = NDArray[np.void]
_NUMBERS = float, complex
SCALES = "a_scale", "b_scale", "c_scale", "d_scale"
EPILOG_INPUTS = "bias", "relu_aux", "gelu_aux", "aux_quantization_scale"


class Operands(NamedTuple):
    """Each field is the user's array or number, its description or spec, or None if absent."""

    a: Any = None
    b: Any = None
    c: Any = None
    alpha: Any = None
    beta: Any = None
    a_scale: Any = None
    b_scale: Any = None
    c_scale: Any = None
    d_scale: Any = None
    bias: Any = None
    relu_aux: Any = None
    gelu_aux: Any = None
    aux_quantization_scale: Any = None

    def present(self) -> dict[str, Any]:
        return {name: x for name, x in zip(self._fields, self, strict=True) if x is not None}

    def without(self, *names: str) -> "Operands":
        return self._replace(**dict.fromkeys(names))

    def described(self) -> "Operands":
        """Return the numbers as they are, with descriptions that do not keep the arrays alive."""
        given = self.present().items()
        return self._replace(**{n: outline(n, x) for n, x in given if not isinstance(x, _NUMBERS)})

    def folded(self) -> "Operands":
        """Return these with the scales that are numbers multiplied into alpha and beta.

        An alpha of 1 and a beta of 0 become None, so that the kernel leaves them out.
        """
        alpha, beta = 1.0 if self.alpha is None else self.alpha, self.beta or 0.0
        a, b, c = (
            x if isinstance(x, _NUMBERS) else 1.0
            for x in (self.a_scale, self.b_scale, self.c_scale)
        )
        alpha *= a * b
        numbers = None if alpha == 1 else alpha, beta * c if beta else None
        if arrays.outline("a", self.a)[0] == np.int8:  # Whole numbers keep its sums exact.
            numbers = as_int32(numbers[0]), as_int32(numbers[1])
        return self._replace(alpha=numbers[0], beta=numbers[1])


def outline(name: str, value: ArrayLike) -> Array:
    """Describe an array without holding it, and without resolving torch's lazy conjugation."""
    is_lazy = getattr(value, "is_conj", bool)()
    array = arrays.require(name, value.conj() if is_lazy else value)  # type: ignore[union-attr]
    return replace(array, owner=None, original=None)


def _number(name: str, value: Any) -> complex:
    is_complex = isinstance(value, complex) or "complex" in str(getattr(value, "dtype", ""))
    try:
        number = complex(value) if is_complex else float(value)
    except (TypeError, ValueError):
        raise OperandError(f"{name} must be a number, not {type(value).__name__}") from None
    return number if number.imag else number.real


def _scale(name: str, value: Scale | None) -> Scale | complex | None:
    if isinstance(value, (numbers.Number, np.generic)):
        return _number(name, value)
    if value is None or arrays.is_array(value):
        return value
    raise TypeError(f"{name} must be a number or an array, not {type(value).__name__}")


def gather(
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    c: ArrayLike | None = None,
    alpha: Number | None = None,
    beta: Number | None = None,
    quantization_scales: MatmulQuantizationScales | Fields | None = None,
    epilog_inputs: EpilogInputs | None = None,
) -> Operands:
    """Collect a call's arguments, with every number as a Python float or complex."""
    scales = as_options(MatmulQuantizationScales, "quantization_scales", quantization_scales)
    inputs: dict[str, Any] = dict(epilog_inputs or {})
    if unknown := [name for name in inputs if name not in EPILOG_INPUTS]:
        raise ValueError(f"the epilog takes no {unknown[0]!r} in epilog_inputs")
    inputs |= {f"{name}_scale": scale for name, scale in vars(scales).items()}
    return Operands(
        a,
        b,
        c,
        None if alpha is None else _number("alpha", alpha),
        None if beta is None else _number("beta", beta),
        **{name: _scale(name, x) if name.endswith("scale") else x for name, x in inputs.items()},
    )


def conjugates_of(qualifiers: Qualifiers | None) -> tuple[bool, bool]:
    """Return whether the qualifiers conjugate `a`, and whether they conjugate `b`."""
    if qualifiers is None:
        return False, False
    form = isinstance(qualifiers, np.ndarray) and (qualifiers.dtype, qualifiers.shape)
    if form != (matrix_qualifiers_dtype, (3,)):
        raise ValueError("qualifiers must be an array of three matrix_qualifiers_dtype")
    a, b, c = map(bool, qualifiers["is_conjugate"])
    if c:
        raise ValueError("qualifiers cannot conjugate c")
    return a, b


def require_replaceable(old: Operands, new: Operands) -> None:
    """Refuse a new `a`, `b` or `c` that differs in shape, dtype or device. Both are described."""
    for name in "abc":
        before, after = getattr(old, name), getattr(new, name)
        if after is None:
            continue
        if before is None:
            raise ValueError(f"this Matmul was made with no {name}")
        was, now = (
            f"{x.dtype} of shape {x.shape} on {x.place}"
            for x in (before, arrays.require(name, after))
        )
        if was != now:
            error = ValueError if before.kind == after.kind else OperandError
            raise error(f"{name} must stay {was}, not {now}")
