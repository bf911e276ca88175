"""`Problem`: the shapes and formats that follow from a product's arguments, and their checks."""

from typing import NamedTuple

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import E4M3, E5M2, FLOAT16, INT32, UINT8, Format, format_of_dtype

from ..gemm.job import Settings
from ..gemm.operands import INT8
from ..memory.sizes import ceil_div
from ..mx.layout import tiled_size
from ..runtime import arrays
from ..runtime.arrays import Array, checks
from ..runtime.arrays.array import Shape
from .enums import MatmulEpilog
from .errors import OperandError
from .operands import EPILOG_INPUTS, SCALES, Operands


class Recipe(NamedTuple):
    """All of a product's arguments that are no operands. This is part of its plan's key."""

    result_format: Format | None
    is_inplace: bool
    has_amax: bool
    has_blocks: bool
    computes_in_float64: bool
    conjugates: tuple[bool, bool]
    settings: Settings
    epilog: MatmulEpilog = MatmulEpilog.DEFAULT
    aux_format: Format | None = None
    has_aux_amax: bool = False
    code_formats: tuple[Format, Format] = E4M3, E4M3  # MX operands of uint8 hold these.


def _format_of(name: str, array: Array) -> Format:
    return format_of_dtype(array.dtype, f"the dtype of {name}")


def _product_shape(a: Shape, b: Shape) -> Shape:
    described = f"a has shape {a} and b has shape {b}"
    if not (a and b) or a[-1] != b[-2:][0]:
        raise ValueError(f"{described}: a's last dimension must match b's rows")
    try:
        batch = a[:-2] if a[:-2] == b[:-2] else np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"{described}, whose batches do not broadcast") from None
    return *batch, (1, *a)[-2], b[-1] if len(b) > 1 else 1


class Problem:
    """A product whose `operands` are descriptions or specs. Nothing here reads their memory.

    `shape` is the result's, with an axis for a vector's missing one. `formats` has an entry for
    "a", "b", the result "d", and "c" if there is one.
    """

    def __init__(self, operands: Operands, recipe: Recipe) -> None:
        self.operands, self.recipe = operands, recipe
        names = "ab" if operands.c is None else "abc"
        given = {name: arrays.require(name, getattr(operands, name)) for name in names}
        self.formats = {name: _format_of(name, array) for name, array in given.items()}
        for name, coded in zip("ab", recipe.code_formats, strict=True):
            if recipe.has_blocks and self.formats[name] is UINT8:
                self.formats[name] = coded
            if not ((format := self.formats[name]).real.is_float or format is INT8):
                raise DTypeError(f"{name} must hold floats, complex numbers or int8, not {format}")
        natural = INT32 if self.formats["a"] is INT8 else self.formats["a"]
        self.formats["d"] = recipe.result_format or self.formats.get("c", natural)
        self.shape = _product_shape(given["a"].shape, given["b"].shape)
        self.has_blocks = recipe.has_blocks and self.is_narrow("a")

    def is_narrow(self, name: str) -> bool:
        return name in self.formats and self.formats[name] in (E4M3, E5M2)

    @property
    def side_format(self) -> Format:
        """The format of side outputs: the result's, or for FP8 that of a wider c, or float16."""
        wide = (self.formats[n] for n in "dc" if n in self.formats and not self.is_narrow(n))
        return next(wide, FLOAT16)

    def needed_scales(self) -> list[str]:
        names = "abc" if self.has_blocks else "abcd"
        return [f"{name}_scale" for name in names if self.is_narrow(name)]

    def surplus_scales(self) -> list[str]:
        given, needed = self.operands.present(), self.needed_scales()
        return [name for name in SCALES if name in given and name not in needed]

    def aux_rows(self, name: str) -> int:
        """Return how many rows of "relu_aux" or "gelu_aux" are not padding."""
        return ceil_div(self.shape[-2], 8) if name == "relu_aux" else self.shape[-2]

    def check(self) -> None:
        """Refuse operands that do not fit each other or the recipe."""
        a, b = self.formats["a"], self.formats["b"]
        if a is not b and not (self.is_narrow("a") and self.is_narrow("b")):
            raise DTypeError(f"a has dtype {a} and b has dtype {b}; convert one of them")
        self._check_places()
        self._check_c()
        self._check_scales()
        self._check_epilog_names()
        self._check_epilog_arrays()

    def _check_places(self) -> None:
        a = self.operands.a
        for name, x in self.operands.present().items():
            if isinstance(x, Array) and x.device != a.device:
                raise (ValueError if x.kind == a.kind else OperandError)(
                    f"a is on {a.place} and {name} is on {x.place}; put all arrays on one device"
                )
            is_complex = isinstance(x, complex) or getattr(x, "kind", None) is complex
            if is_complex and not self.formats["d"].part:
                raise OperandError(f"{name} is complex, and the result is {self.formats['d']}")

    def _check_c(self) -> None:
        c = self.operands.c
        if self.recipe.is_inplace and (c is None or c.shape != self.shape):
            raise ValueError(f"inplace needs a c of the result's shape, {self.shape}")
        if c is not None and len(c.shape) < 2:
            raise ValueError("c needs at least two axes; give a vector the shape (M, 1)")
        if c is not None and not checks.broadcasts(c.shape, self.shape):
            raise ValueError(
                f"c has shape {c.shape}, whose dimensions do not broadcast to {self.shape}"
            )

    def _check_scales(self) -> None:
        given = self.operands.present()
        if missing := [name for name in self.needed_scales() if name not in given]:
            raise ValueError(f"the quantization scale of {missing[0][0]} is missing")
        if surplus := self.surplus_scales():
            raise ValueError(
                f"the quantization scale of {surplus[0][0]} is only for FP8 with one scale"
            )
        for name in "ab" * self.has_blocks:
            shape, scale = given[name].shape, given[f"{name}_scale"]
            if len(shape) < 2:
                raise ValueError("block_scaling needs matrices, not a vector")
            if not isinstance(scale, Array):
                raise OperandError(f"block_scaling needs an array of scales for {name}")
            if scale.shape != (needed := (tiled_size(shape),)):
                raise ValueError(f"the scales of {name} have shape {scale.shape}, not {needed}")

    def _check_epilog_names(self) -> None:
        name, aux_format = self.recipe.epilog.name, self.recipe.aux_format
        needed = {"bias"} if name.endswith("BIAS") else set()
        if name.startswith(("DRELU", "DGELU")):
            needed.add(f"{name[1:5].lower()}_aux")
        optional = {"aux_quantization_scale"} if aux_format and aux_format.bits == 8 else set()
        if name.startswith("GELU_AUX"):
            needed |= optional
        elif ("AUX" in name or "BGRAD" in name) and (aux_format or self.recipe.has_aux_amax):
            raise ValueError("aux_type and aux_amax are for the GELU_AUX epilogs")
        given = self.operands.present().keys() & EPILOG_INPUTS
        if missing := needed - given:
            raise ValueError(f"the epilog {name} needs {min(missing)!r} in epilog_inputs")
        if extra := given - needed - optional:
            raise ValueError(f"the epilog {name} takes no {min(extra)!r} in epilog_inputs")

    def _check_epilog_arrays(self) -> None:
        *batch, m, n = self.shape
        for name in self.operands.present().keys() & {"bias", "relu_aux", "gelu_aux"}:
            array = arrays.require(name, getattr(self.operands, name))
            *own_batch, rows, columns = (*array.shape, 1, 1)[: max(len(array.shape), 2)]
            if name == "bias":
                fits, needed = (rows, columns) == (m, 1), f"({m},) or {(*batch, m, 1)}"
            else:
                least, format = self.aux_rows(name), _format_of(name, array)
                fits = rows >= least and columns == n
                needed = f"{(*batch, least, n)}, or more rows"
                if not (format is UINT8 if name == "relu_aux" else format.real.is_float):
                    kind = "uint8" if name == "relu_aux" else "floats"
                    raise DTypeError(f"{name} must hold {kind}, not {format}")
            if not (fits and checks.broadcasts(tuple(own_batch), tuple(batch))):
                raise ValueError(f"{name} has shape {array.shape}, and needs {needed}")
