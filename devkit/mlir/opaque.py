"""Translating types between the two compilers, which share no class.

A name that starts with `mlir_` is numba-cuda-mlir's, and `types` is numba-cuda's.
"""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence

from llvmlite import ir
from numba import cuda
from numba_cuda_mlir import cuda as mlir_cuda
from numba_cuda_mlir import extending, models
from numba_cuda_mlir import types as public_types
from numba_cuda_mlir._mlir import ir as mlir_ir
from numba_cuda_mlir._mlir.dialects import arith, llvm
from numba_cuda_mlir.lowering_utilities import i64_of
from numba_cuda_mlir.numba_cuda import types as mlir_types
from numba_cuda_mlir.numba_cuda.typeconv import Conversion

from typing_ext.codegen.softfloat import I64
from typing_ext.compat import cuda_target, types
from typing_ext.compat.extensions import PlainFunction
from typing_ext.compat.kernels import compiling
from typing_ext.core.errors import refuse
from typing_ext.core.formats import BFLOAT16, COMPLEX, E4M3, E5M2, FLOAT32, FLOAT64, FORMATS

from .words import held_layout, leaves_of

_RENAMED = {BFLOAT16: "bf16", E4M3: "f8E4M3FN", E5M2: "f8E5M2"}
_SCALARS = {
    format.scalar: getattr(public_types, _RENAMED.get(format, str(format.scalar)))
    for format in (*FORMATS, COMPLEX[FLOAT32], COMPLEX[FLOAT64])
} | {types.none: mlir_types.none}
_NUMBA_SCALARS = {mlir_type: numba_type for numba_type, mlir_type in _SCALARS.items()}
_NUMBA_SCALARS[mlir_types.bfloat16] = BFLOAT16.scalar  # That compiler has two such types.
BFLOAT16_TYPES = {mlir_types.bfloat16, _SCALARS[BFLOAT16.scalar]}
_TUPLES = types.Tuple, types.UniTuple, types.NamedTuple, types.NamedUniTuple
_FLOATS = {ir.HalfType: "f16", ir.FloatType: "f32", ir.DoubleType: "f64"}
_serial_numbers = itertools.count()


class Opaque(mlir_types.Callable, mlir_types.IterableType):
    """A value of the numba-cuda type `inner`, on which only numba-cuda can compile operations."""

    def __init__(self, inner: types.Type) -> None:
        self.inner, self._serial = inner, next(_serial_numbers)
        super().__init__(str(inner))

    @property
    def key(self) -> Hashable:
        return self.inner

    @property
    def mangling_args(self) -> tuple[str, list[int]]:
        return "Devkit", [self._serial]

    @property
    def iterator_type(self) -> mlir_types.Type:
        if not hasattr(self.inner, "lane_type"):
            raise refuse(f"numba-cuda-mlir cannot loop over {self}; index it instead")
        return mlir_types.UniTupleIter(self.as_tuple)

    @property
    def as_tuple(self) -> mlir_types.UniTuple:
        return mlir_types.UniTuple(to_mlir(self.inner.lane_type), self.inner.count)

    def get_call_type(
        self, context: object, args: Sequence[object], keywords: Mapping[str, object]
    ) -> None:
        """`inference.py` types every call before this is asked."""

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: object) -> Hashable:
        return self

    def unify(self, context: object, other: mlir_types.Type) -> mlir_types.Type | None:
        with compiling():
            unified = cuda_target.typing_context.unify_pairs(self.inner, to_numba(other))
        return None if unified is None else to_mlir(unified)

    def can_convert_to(self, context: object, other: mlir_types.Type) -> Conversion | None:
        return _conversion(self, other)

    def can_convert_from(self, context: object, other: mlir_types.Type) -> Conversion | None:
        return _conversion(other, self)


class Passed(Opaque):
    """A kernel's argument, which is one struct of the parameters that numba-cuda would take."""

    @functools.cached_property
    def parts(self) -> tuple[ir.Type, ...]:
        return tuple(cuda_target.target_context.get_arg_packer([self.inner]).argument_types)


def _conversion(source: mlir_types.Type, target: mlir_types.Type) -> Conversion | None:
    is_known = [isinstance(t, Opaque) or t in _NUMBA_SCALARS for t in (source, target)]
    if isinstance(target, Passed) or not all(is_known):
        return None
    found = cuda_target.typing_context.can_convert(to_numba(source), to_numba(target))
    return found and Conversion[found.name]


def _spelled(llvm_type: ir.Type) -> str:
    """Return MLIR's name for an LLVM type."""
    if isinstance(llvm_type, ir.PointerType):
        return f"!llvm.ptr<{llvm_type.addrspace}>"
    if isinstance(llvm_type, ir.BaseStructType):
        return f"!llvm.struct<({', '.join(map(_spelled, llvm_type.elements))})>"
    if isinstance(llvm_type, (ir.ArrayType, ir.VectorType)):
        kind = "vector" if isinstance(llvm_type, ir.VectorType) else "!llvm.array"
        return f"{kind}<{llvm_type.count} x {_spelled(llvm_type.element)}>"
    return _FLOATS.get(type(llvm_type), str(llvm_type))


def passed_layout(passed: Passed) -> ir.LiteralStructType:
    """Return the struct, in which addresses are integers. It starts with one unused word."""
    parts = [I64 if isinstance(part, ir.PointerType) else part for part in passed.parts]
    return ir.LiteralStructType([I64, *parts])


def parsed(llvm_type: ir.Type) -> mlir_ir.Type:
    return mlir_ir.Type.parse(_spelled(llvm_type))


@extending.register_model(Opaque)
class OpaqueModel(models.PrimitiveModel):
    def __init__(self, manager: object, opaque: Opaque) -> None:
        layout = held_layout(cuda_target.target_context.get_value_type(opaque.inner))
        super().__init__(manager, opaque, parsed(layout))


@extending.register_model(Passed)
class PassedModel(models.PrimitiveModel):
    """Takes a struct of integers as the parameter, and holds them in the usual vector."""

    def __init__(self, manager: object, passed: Passed) -> None:
        super().__init__(manager, passed, parsed(held_layout(passed_layout(passed))))
        self._leaves = leaves_of(passed_layout(passed))

    def get_argument_type(self) -> mlir_ir.Type:
        return parsed(ir.LiteralStructType(self._leaves))

    def from_argument(self, lower: object, struct: mlir_ir.Value) -> mlir_ir.Value:
        words = llvm.mlir_undef(self.be_type)
        for place, leaf in enumerate(self._leaves):
            lane = llvm.extractvalue(parsed(leaf), struct, [place])
            lane = arith.extui(parsed(I64), lane) if leaf != I64 else lane
            words = llvm.insertelement(words, lane, i64_of(place))
        return words

    def as_argument(self, lower: object, words: mlir_ir.Value) -> mlir_ir.Value:
        struct = llvm.mlir_undef(self.get_argument_type())
        for place, leaf in enumerate(self._leaves):
            lane = llvm.extractelement(words, i64_of(place))
            lane = arith.trunci(parsed(leaf), lane) if leaf != I64 else lane
            struct = llvm.insertvalue(struct, lane, [place])
        return struct


def is_plain_tuple(numba_type: types.Type) -> bool:
    return type(numba_type) in _TUPLES


def scalar_of(numba_type: types.Type) -> mlir_types.Type | None:
    return _SCALARS.get(numba_type)


def to_mlir(numba_type: types.Type) -> mlir_types.Type:
    """Return the type of a result: that compiler's own for numbers and tuples, or else opaque."""
    if isinstance(numba_type, (types.IntegerLiteral, types.BooleanLiteral)):
        return mlir_types.literal(numba_type.literal_value)
    if is_plain_tuple(numba_type):
        items = [to_mlir(item) for item in numba_type]
        return mlir_types.BaseTuple.from_types(items, getattr(numba_type, "instance_class", None))
    has_arithmetic = numba_type in _SCALARS and numba_type not in (E4M3.scalar, E5M2.scalar)
    return _SCALARS[numba_type] if has_arithmetic else Opaque(numba_type)


def to_numba(mlir_type: mlir_types.Type) -> types.Type:
    """Return the type that an operation of numba-cuda's sees."""
    match mlir_type:
        case Opaque():
            return mlir_type.inner
        case mlir_types.Literal():
            return types.literal(mlir_type.literal_value)
        case mlir_types.Array(dtype=dtype, ndim=rank, layout=layout, aligned=aligned):
            return types.Array(to_numba(dtype), rank, layout, not mlir_type.mutable, None, aligned)
        case mlir_types.BaseTuple():
            items = [to_numba(item) for item in mlir_type]
            return types.BaseTuple.from_types(items, getattr(mlir_type, "instance_class", None))
        case mlir_types.NumberClass():
            return types.NumberClass(to_numba(mlir_type.dtype))
        case mlir_types.DTypeSpec():
            return types.DType(to_numba(mlir_type.dtype))
        case mlir_types.Dispatcher():
            return PlainFunction(mlir_type.dispatcher.py_func)
        case mlir_types.Function():
            return _function_type(mlir_type.typing_key)
        case _ if mlir_type in _NUMBA_SCALARS:
            return _NUMBA_SCALARS[mlir_type]
    raise refuse(
        f"devkit's values and functions do not mix with numba-cuda-mlir's {mlir_type}; "
        "use numbers, tuples, arrays and devkit's own functions there"
    )


def _function_type(function: object) -> types.Type:
    for space in "shared", "local":
        if function is getattr(mlir_cuda, space).array:
            with compiling():
                resolve = cuda_target.typing_context.resolve_getattr
                return resolve(resolve(types.Module(cuda), space), "array")
    if (found := type_of_global(function)) is None:
        name = f"{function.__module__}.{getattr(function, '__qualname__', function)}"
        raise refuse(
            f"{name} does not take devkit's values under numba-cuda-mlir; give it numbers, "
            "use devkit's own function, or compile this kernel with numba.cuda.jit"
        )
    return found


def type_of_global(value: object) -> types.Type | None:
    try:
        with compiling():
            return cuda_target.typing_context.resolve_value_type(value)
    except (ValueError, TypeError):
        return None


def is_opaque(mlir_type: object) -> bool:
    """Return whether a value is opaque, or is a tuple that holds such a value."""
    if isinstance(mlir_type, mlir_types.BaseTuple):
        return any(map(is_opaque, mlir_type))
    return isinstance(mlir_type, Opaque)
