"""`unroll`: a range whose loop NVVM unrolls fully, however heavy its body."""

from collections.abc import Sequence

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function
from ..codegen.models import members, struct_of
from ..codegen.softfloat import I64
from ..compat import (
    BaseContext,
    DataModelManager,
    Signature,
    cgutils,
    lowering_registry,
    models,
    register_model,
    types,
)
from ..core import signatures
from ..core.errors import refuse
from ..core.signatures import called_as
from ..core.types import constant

MOST_TURNS = 1024


class Unrolled(types.SimpleIteratorType):
    def __init__(self, turns: range) -> None:
        self.turns = turns
        super().__init__(f"unrolled({turns})", types.int64)


@register_model(Unrolled)
class UnrolledModel(models.StructModel):
    def __init__(self, manager: DataModelManager, unrolled: Unrolled) -> None:
        super().__init__(manager, unrolled, [("turn", types.EphemeralPointer(types.int64))])


@called_as(signatures.unroll)
@device_function
def unroll(*bounds: types.Type) -> Plan:
    """Loop as `range` does, but fully unrolled. The bounds are constant expressions."""
    try:
        turns = range(*(constant("each bound of unroll()", bound) for bound in bounds))
    except ValueError as error:
        raise refuse(f"unroll(): {error}") from None
    if len(turns) > MOST_TURNS:
        raise refuse(f"unroll() makes at most {MOST_TURNS} turns, not {len(turns)}")

    def emit(first: Value, *_: Value) -> ir.Value:
        return struct_of(first.builder, [cgutils.alloca_once_value(first.builder, I64(0))])

    return Plan(Unrolled(turns), emit)


def _leads_to(block: ir.Block, successor: ir.Block) -> bool:
    return any(target is successor for target in block.terminator.operands)


def _mark_loop(header: ir.Block) -> None:
    """Ask NVVM to unroll the loop that starts at `header`.

    The hint goes on the branches back to the header. They do not exist yet, so it is added as the
    IR is printed.
    """
    function, module = header.parent, header.parent.module
    hint = module.add_metadata(["llvm.loop.unroll.full"])
    loop = module.add_metadata([f"{function.name} {header.name}"])
    loop.operands = loop, hint  # A loop's node starts with itself.
    print_body = function.descr_body

    def mark_and_print(lines: list[str]) -> None:
        later = function.blocks[function.blocks.index(header) :]
        start = header
        if not any(_leads_to(block, header) for block in later):
            # A long loop's bytecode starts with an EXTENDED_ARG, which gets its own block.
            start = next(block for block in function.blocks if _leads_to(block, header))
        for block in later:
            if _leads_to(block, start):
                block.terminator.set_metadata("llvm.loop", loop)
                block.terminator._clear_string_cache()
        print_body(lines)

    function.descr_body = mark_and_print


@lowering_registry.lower("iternext", Unrolled)
def _next_turn(
    context: BaseContext, builder: ir.IRBuilder, resolved: Signature, args: Sequence[ir.Value]
) -> ir.Value:
    turns, (counter,) = resolved.args[0].turns, members(builder, args[0])
    _mark_loop(builder.block)
    turn = builder.load(counter)
    builder.store(builder.add(turn, I64(1)), counter)
    pair = context.make_helper(builder, resolved.return_type)
    pair.first = builder.add(builder.mul(turn, I64(turns.step)), I64(turns.start))
    pair.second = builder.icmp_signed("<", turn, I64(len(turns)))
    return pair._getvalue()
