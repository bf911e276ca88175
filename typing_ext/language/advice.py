"""Advice for ordinary mistakes, for which Numba would only list the overloads that it tried."""

import operator
from types import ModuleType

import numpy as np

from ..codegen.define import Plan, Rule, extend
from ..compat import types
from ..compat.extensions import when_a_module_attribute_has_no_type
from ..core.errors import refuse
from ..core.types import Vector
from ..memory.position import Position

_FOR_NUMPYS = {name: f"v.{name}()" for name in ("sum", "min", "max", "any", "all")}
_FOR_NUMPYS |= dict.fromkeys(("gcd", "lcm", "spacing", "sinc"), "devkit.map_lanes")
_FOR_NUMPYS |= {"dot": "devkit.dot"}


def _instead_of(name: str) -> Rule:
    def rule(*given: types.Type) -> Plan:
        raise refuse(f"np.{name} takes no vectors; use {_FOR_NUMPYS[name]}")

    return rule


for _name in _FOR_NUMPYS:
    extend(getattr(np, _name), Vector)(_instead_of(_name))


@extend(operator.getitem, Position)
def _read_at(array: types.Type, at: types.Type) -> Plan:
    raise refuse("a position is no index; use devkit.load(operand, at), or at.row and at.column")


@when_a_module_attribute_has_no_type
def _host_function(module: ModuleType, name: str) -> None:
    if module.__name__.partition(".")[0] == "devkit" and callable(getattr(module, name)):
        raise refuse(f"{module.__name__}.{name} runs on the host, not inside a kernel")
