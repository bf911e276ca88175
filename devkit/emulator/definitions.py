"""A table from the names of GPU-only functions to bodies for the host."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir


@dataclass(frozen=True)
class Definition:
    """A function for the host. `body` takes a builder and the arguments, and returns the result."""

    result: ir.Type
    parameters: list[ir.Type]
    body: Callable[..., ir.Value | None]

    def add_to(self, module: ir.Module, name: str) -> None:
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(self.result, self.parameters), name
        )
        builder = ir.IRBuilder(function.append_basic_block())
        value = self.body(builder, *function.args)
        if isinstance(self.result, ir.VoidType):
            builder.ret_void()
        else:
            builder.ret(value)


Definer = Callable[..., Definition]
_TABLE: list[tuple[re.Pattern[str], Definer]] = []


def defines(pattern: str) -> Callable[[Definer], Definer]:
    """Register a definer for the names that match `pattern`. It is called with the groups."""

    def register(definer: Definer) -> Definer:
        _TABLE.append((re.compile(pattern, re.DOTALL), definer))
        return definer

    return register


def lookup(name: str) -> Definition | None:
    """Return the host's body for a function, or None if the emulator does not know it."""
    for pattern, definer in _TABLE:
        if match := pattern.fullmatch(name):
            return definer(*match.groups())
    return None
