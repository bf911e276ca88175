"""Rewriting a function's IR so that more of its values are constant.

Constant branches lose their dead side, and a loop over `unroll` becomes one copy of its body for
each turn. Other unrolled loops are left to NVVM, which compiles much faster.
"""

import contextlib
import copy

from ..compat.inference import Blocks, Function, compute_cfg_from_blocks, numba_ir
from ..core.errors import refuse
from .evaluation import Varies, evaluate
from .unroll import Unrolled

MOST_COPIES = 128


def _kind(statement: numba_ir.Stmt) -> str | None:
    is_assignment = isinstance(statement, numba_ir.Assign)
    return getattr(statement.value, "op", None) if is_assignment else None


def _block(like: numba_ir.Block, body: list[numba_ir.Stmt]) -> numba_ir.Block:
    block = numba_ir.Block(like.scope, like.loc)
    block.body = body
    return block


def _without_phis(function: Function) -> Blocks:
    """Return the blocks with each phi turned into assignments on the edges that lead to it."""
    blocks = {
        label: _block(block, [s for s in block.body if _kind(s) != "phi"])
        for label, block in function.blocks.items()
    }
    for block in function.blocks.values():
        for phi in (s for s in block.body if _kind(s) == "phi"):
            inputs = zip(phi.value.incoming_blocks, phi.value.incoming_values, strict=True)
            for label, value in inputs:
                if value is not numba_ir.UNDEFINED:
                    blocks[label].body.insert(-1, numba_ir.Assign(value, phi.target, value.loc))
    return blocks


def _replace(function: Function, blocks: Blocks) -> None:
    alive = compute_cfg_from_blocks(blocks).nodes()
    function.replace_blocks({label: blocks[label] for label in sorted(alive)})


def drop_dead_branches(function: Function) -> bool:
    """Turn each branch on a constant into a jump, and return whether there was one."""
    jumps = {}
    for label, block in function.blocks.items():
        if isinstance(branch := block.terminator, numba_ir.Branch):
            with contextlib.suppress(Varies):
                taken = branch.truebr if evaluate(function, branch.cond) else branch.falsebr
                jumps[label] = numba_ir.Jump(taken, branch.loc)
    if jumps:
        blocks = _without_phis(function)
        for label, jump in jumps.items():
            blocks[label].body[-1] = jump
        _replace(function, blocks)
    return bool(jumps)


def _turns(function: Function, header: int) -> range | None:
    """Return the turns of the loop that starts at a block, if it is a loop over `unroll`."""
    for step in function.blocks[header].find_exprs("iternext"):
        if isinstance(iterator := function.type_of(step.value), Unrolled):
            return iterator.turns
    return None


def loop_that_sets(function: Function, variable: numba_ir.Var) -> int | None:
    """Return the header of an unrolled loop in whose copies the variable may be constant."""
    label, source = function.definitions.get(variable.name, (0, None))
    kind = getattr(source, "op", None)
    if kind == "pair_first":
        headers = [label]
    else:
        loops = compute_cfg_from_blocks(function.blocks).loops()
        headers = sorted(h for h, loop in loops.items() if kind == "phi" and label in loop.body)
    return next((header for header in headers if _turns(function, header) is not None), None)


def _copied(statement: numba_ir.Stmt, labels: dict[int, int]) -> numba_ir.Stmt:
    statement = copy.copy(statement)
    if _kind(statement):
        old = statement.value
        statement.value = numba_ir.Expr(old.op, old.loc, **old._kws)
    elif isinstance(statement, numba_ir.Jump):
        statement.target = labels[statement.target]
    elif isinstance(statement, numba_ir.Branch):
        statement.truebr, statement.falsebr = labels[statement.truebr], labels[statement.falsebr]
    return statement


def _header_of_turn(header: numba_ir.Block, value: int, successor: int) -> numba_ir.Block:
    """Return a loop's header with a constant for its variable, and without its test."""
    body = [
        numba_ir.Assign(numba_ir.Const(value, s.loc), s.target, s.loc)
        if _kind(s) == "pair_first"
        else _copied(s, {})
        for s in header.body[:-1]
        if _kind(s) not in ("iternext", "pair_second")
    ]
    return _block(header, [*body, numba_ir.Jump(successor, header.terminator.loc)])


def copy_turns(function: Function, header: int) -> None:
    """Replace the unrolled loop that starts at a block with a copy of its body for each turn."""
    turns, blocks = _turns(function, header) or range(0), _without_phis(function)
    if len(turns) > MOST_COPIES:
        raise refuse(
            f"a loop whose variable serves as a constant makes at most {MOST_COPIES} turns, and "
            f"the one at line {blocks[header].loc.line} makes {len(turns)}"
        )
    test, dominators = blocks[header].terminator, compute_cfg_from_blocks(blocks).dominators()
    # The body includes the blocks that leave by `break` or `return`, which may use the variable.
    body = [label for label in blocks if test.truebr in dominators[label]]
    # Labels keep their order, since that tells an inner loop's entry from its back edges.
    span = max(blocks) + 1
    outside = {label: label + span * (len(turns) + 1) * (label > header) for label in blocks}
    result = {
        outside[label]: _block(block, [_copied(s, outside) for s in block.body])
        for label, block in blocks.items()
        if label not in (header, *body)
    }
    for turn, value in enumerate(turns):
        labels = outside | {label: label + span * turn for label in body}
        labels[header] = header + span * (turn + 1)
        result[header + span * turn] = _header_of_turn(blocks[header], value, labels[test.truebr])
        for label in body:
            statements = [_copied(s, labels) for s in blocks[label].body]
            result[labels[label]] = _block(blocks[label], statements)
    last = _header_of_turn(blocks[header], turns.stop, outside[test.falsebr])
    _replace(function, result | {header + span * len(turns): last})
