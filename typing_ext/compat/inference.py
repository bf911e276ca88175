"""Hooks into Numba's type inference, and the private names for rewriting the IR that it types."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

from numba.cuda import types
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.analysis import compute_cfg_from_blocks
from numba.cuda.core.ir_utils import build_definitions
from numba.cuda.core.postproc import PostProcessor
from numba.cuda.core.ssa import reconstruct_ssa
from numba.cuda.core.typeinfer import CallConstraint, TypeInferer, TypeVar

__all__ = ["compute_cfg_from_blocks", "numba_ir"]

Blocks = dict[int, numba_ir.Block]


@dataclass(frozen=True)
class Function:
    """A function's IR in SSA form, with the types that inference has found so far."""

    inferer: TypeInferer

    @property
    def blocks(self) -> Blocks:
        return dict(self.inferer.func_ir.blocks)

    @cached_property
    def definitions(self) -> dict[str, tuple[int, object]]:
        """The label of the block that assigns each variable, and what it assigns."""
        return {
            statement.target.name: (label, statement.value)
            for label, block in self.blocks.items()
            for statement in block.find_insts(numba_ir.Assign)
        }

    def type_of(self, variable: numba_ir.Var) -> types.Type | None:
        found = self.inferer.typevars.get(variable.name)
        return found and found.type

    def replace_blocks(self, blocks: Blocks) -> None:
        """Give the function a new body, which may assign a variable more than once."""
        function = self.inferer.func_ir
        function.blocks = blocks
        reconstruct_ssa(function)
        function._definitions = build_definitions(function.blocks)
        PostProcessor(function).run(emit_dels=False)


@dataclass(frozen=True)
class Call:
    """A call, an operator or an indexing, while it is being typed.

    `resolve` types it as if the variables that it is given, by name, had other types.
    """

    function: Function
    callee: types.Type
    arguments: list[numba_ir.Var]
    resolve: Callable[[Mapping[str, types.Type]], None]


_call_typers: list[Callable[[Call], None]] = []
_rewriters: list[Callable[[Exception], bool]] = []


def type_calls_through(typer: Callable[[Call], None]) -> None:
    """Let `typer` resolve every call in Numba's place."""
    _call_typers[:] = [typer]


def type_call(
    original: Callable[..., None],
    constraint: CallConstraint,
    inferer: TypeInferer,
    typevars: Mapping[str, TypeVar],
    fnty: types.Type,
) -> None:
    def resolve(others: Mapping[str, types.Type]) -> None:
        given = {
            name: SimpleNamespace(defined=True, getone=lambda other=other: other)
            for name, other in others.items()
        }
        original(constraint, inferer, collections.ChainMap(given, typevars), fnty)  # type: ignore[arg-type]

    arguments = [*constraint.args, *dict(constraint.kws).values()]
    _call_typers[0](Call(Function(inferer), fnty, arguments, resolve))


def when_typing_fails(rewrite: Callable[[Exception], bool]) -> None:
    """Call `rewrite(error)`. If it changes the function and returns True, typing starts again."""
    _rewriters.append(rewrite)


def type_again_after_rewriting(
    original: Callable[..., object], *args: object, **keywords: object
) -> object:
    while True:
        try:
            return original(*args, **keywords)
        except TypeError as error:
            if not any(rewrite(error) for rewrite in _rewriters):
                raise
