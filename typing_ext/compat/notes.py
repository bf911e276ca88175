"""Instructions for the emulator alone, which lowering writes into the IR as comments.

A GPU and the emulator share each lowered function. NVVM skips a comment, so a note costs nothing
on a GPU, and the emulator removes `PREFIX` to run it. Notes say which source line a thread is on,
and check each index against its own axis.
"""

import contextlib
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import types
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.base import BaseContext
from numba.cuda.lowering import Lower

from .temporary import SharedContext, wrapped

PREFIX, SOURCE_PREFIX = "emulator: ", "source: "
VERBS = ("accessed", "read", "wrote", "took a view")
_I64 = ir.IntType(64)
_INDEX = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [_I64] * 3), "emu.index")


class IndexUse(NamedTuple):
    """What a statement does with an index. Each field is below 2^15, and 0 if it is not known."""

    verb: int  # a place in VERBS
    size: int  # of an element, in bytes
    axis_from_one: int
    wraps: int  # 1 if a negative index has had the extent added to it

    def pack(self) -> int:
        return sum(field << 16 * place for place, field in enumerate(self))

    @classmethod
    def unpack(cls, word: int) -> "IndexUse":
        return cls(*(word >> 16 * place & 0xFFFF for place in range(4)))


@contextlib.contextmanager
def _as_notes(builder: ir.IRBuilder) -> Iterator[None]:
    """Turn the straight-line code that is emitted in this context into notes."""
    scratch = ir.Block(builder.function, "notes")
    with builder.goto_block(scratch):
        yield
    for instruction in scratch.instructions:
        instruction.metadata.clear()
        builder.comment(f"{PREFIX}{instruction}")


def note_statement(original: Callable[..., None], lowering: Lower, statement: Any) -> None:
    """Lower a statement, after a note of its line if that differs from the last one's."""
    builder, file, place = lowering.builder, lowering.func_ir.loc.filename, statement.loc
    if not hasattr(builder, "noted_place"):
        builder.comment(SOURCE_PREFIX + urllib.parse.quote(file, errors="surrogateescape"))
        builder.noted_place = None
    is_own = place.filename == file and (place.line or 0) > 0  # It may come from an inlined body.
    if is_own and not isinstance(statement, numba_ir.del_types):
        if builder.noted_place != (builder.block, place.line):
            builder.comment(f"{PREFIX}call void @emu.line(i64 {place.line})")
        builder.noted_place = builder.block, place.line
    if isinstance(statement, numba_ir.return_types):
        builder.comment(f"{PREFIX}call void @emu.returns()")
    builder.noted_statement = lowering.typeof, statement
    original(lowering, statement)


def _verb_and_size(builder: ir.IRBuilder) -> tuple[int, int]:
    """Describe the access that the statement being lowered makes."""
    if not hasattr(builder, "noted_statement"):
        return VERBS.index("accessed"), 0
    typeof, statement = builder.noted_statement
    if isinstance(statement, numba_ir.setitem_types + numba_ir.staticsetitem_types):
        verb, array = "wrote", typeof(statement.target.name)
    elif getattr(getattr(statement, "value", None), "op", "") in ("getitem", "static_getitem"):
        is_view = isinstance(typeof(statement.target.name), types.Array)
        verb, array = (
            ("took a view", None) if is_view else ("read", typeof(statement.value.value.name))
        )
    else:
        verb, array = "accessed", None
    element = getattr(getattr(array, "array_type", array), "dtype", None)
    return VERBS.index(verb), getattr(element, "bitwidth", 0) // 8


def _check(
    builder: ir.IRBuilder, index: ir.Value, extent: ir.Value, axis: int | None, wraps: bool
) -> None:
    use = IndexUse(*_verb_and_size(builder), 0 if axis is None else axis + 1, wraps)
    builder.call(_INDEX, [builder.sext(index, _I64), builder.sext(extent, _I64), _I64(use.pack())])


def note_subscript(
    original: Callable[..., ir.Value],
    context: BaseContext,
    builder: ir.IRBuilder,
    index_type: types.Integer,
    index: ir.Value,
    extent: ir.Value,
) -> ir.Value:
    """Check an integer in `array[...]`, which may stand beside slices or come from an array."""
    wrapped_index = original(context, builder, index_type, index, extent)
    axis = extent.indices[0] if isinstance(extent, ir.ExtractValue) else None
    with _as_notes(builder):
        _check(builder, wrapped_index, extent, axis, index_type.signed)
    return wrapped_index


def note_item_pointer(
    original: Callable[..., ir.Value],
    context: BaseContext,
    builder: ir.IRBuilder,
    aryty: types.Array,
    ary: Any,
    inds: Sequence[ir.Value],
    wraparound: bool = False,
    boundscheck: bool = False,
) -> ir.Value:
    """Check the indices of an atomic or a cache hint. Only a user's indices wrap around."""
    if wraparound:
        with _as_notes(builder):
            for axis, index in enumerate(builder.sext(index, _I64) for index in inds):
                extent = builder.extract_value(ary.shape, axis)
                is_negative = builder.icmp_signed("<", index, _I64(0))
                index = builder.select(is_negative, builder.add(index, extent), index)
                _check(builder, index, extent, axis, wraps=True)
    return original(context, builder, aryty, ary, inds, wraparound, boundscheck)


def note_flat_indices(original: Callable[..., type], flat: types.NumpyFlatType) -> type:
    """Return the class that lowers `array.flat`, with a check on `array.flat[index]`."""
    plain = original(flat)

    def checked(method: Callable[..., Any]) -> Callable[..., Any]:
        def access(self: Any, context: BaseContext, builder: ir.IRBuilder, *args: Any) -> Any:
            _, array, index = args[:3]
            with _as_notes(builder):
                _check(builder, index, array.nitems, axis=None, wraps=False)
            return method(self, context, builder, *args)

        return access

    methods = {name: checked(getattr(plain, name)) for name in ("getitem", "setitem")}
    return type(plain.__name__, (plain,), methods)


@SharedContext
def taking_notes() -> Iterator[None]:
    """In this context, each function that Numba lowers gets its notes."""
    from numba.cuda import cgutils
    from numba.cuda.np import arrayobj

    with (
        wrapped(Lower, "lower_inst", note_statement),
        wrapped(arrayobj, "fix_integer_index", note_subscript),
        wrapped(cgutils, "get_item_pointer", note_item_pointer),
        wrapped(arrayobj, "make_array_flat_cls", note_flat_indices),
    ):
        yield
