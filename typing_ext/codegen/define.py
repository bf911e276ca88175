"""Typing and lowering of an operation from one function.

A *rule* takes the types of the arguments, as parameters with the names and defaults that users
see. It returns a `Plan`, or None to leave the call to Numba.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import cuda

from ..compat import (
    AbstractTemplate,
    AttributeTemplate,
    cuda_target,
    lowering_registry,
    signature,
    typeof,
    types,
    typing_registry,
)
from ..compat.extensions import PlainFunction
from ..core.errors import refuse
from ..core.types import adopted
from .models import pack, unpack
from .registers import Registers


@dataclass(frozen=True)
class Value:
    """A typed value in the function that is being lowered."""

    context: Any
    builder: ir.IRBuilder
    type: Any
    llvm: ir.Value

    def registers(self) -> Registers:
        return unpack(self.builder, self.type, self.llvm)

    def beside(self, numba_type: Any, content: "ir.Value | Registers") -> "Value":
        """Another value in the same function."""
        llvm = pack(numba_type, content) if isinstance(content, Registers) else content
        return Value(self.context, self.builder, numba_type, llvm)

    def cast(self, numba_type: Any) -> ir.Value:
        return self.context.cast(self.builder, self.llvm, self.type, numba_type)

    def items(self) -> list["Value"]:
        """Of a tuple."""
        extract = functools.partial(self.builder.extract_value, self.llvm)
        return [self.beside(item, extract(i)) for i, item in enumerate(self.type)]


@dataclass(frozen=True)
class Plan:
    """`emit` takes a `Value` for each argument, and returns registers or an LLVM value.

    With `needs_site` it takes one more first, for a call that may have no argument.
    """

    result: Any
    emit: Callable[..., Any] = lambda *values: None
    needs_site: bool = False


Rule = Callable[..., Plan | None]
inlined = cuda.jit(device=True, forceinline=True)
_jitted = functools.cache(inlined)


def type_of_constant(value: Any) -> Any:
    return types.maybe_literal(value) or typeof(value)


def _without_omitted(numba_type: Any) -> Any:
    is_omitted = isinstance(numba_type, types.Omitted)
    return type_of_constant(numba_type.value) if is_omitted else numba_type


def _run(plan: Plan, context: Any, builder: ir.IRBuilder, given: Any, args: Any) -> ir.Value:
    values = []
    for numba_type, arg in zip(map(_without_omitted, given), args, strict=True):
        if not isinstance(arg, ir.Value):  # Numba passes an operator's constants unlowered.
            arg = context.get_constant_generic(builder, types.unliteral(numba_type), arg)
        value = Value(context, builder, numba_type, arg)
        ours = adopted(numba_type)
        values.append(value if ours == numba_type else value.beside(ours, value.registers()))
    site = Value(context, builder, types.none, context.get_dummy_value())
    result = plan.emit(*[site] * plan.needs_site, *values)
    if result is None:
        return context.get_dummy_value()
    return pack(plan.result, result) if isinstance(result, Registers) else result


class Operation:
    """A rule, lowered under a key of its own. A method's rule takes its receiver first."""

    def __init__(self, rule: Rule, is_method: bool = False) -> None:
        self.rule, self.is_method = rule, is_method
        parameters = list(inspect.signature(rule).parameters.values())
        self.parameters = inspect.Signature(parameters[is_method:])
        self.is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        lowering_registry.lower(self, types.VarArg(types.Any))(self._lower)

    def resolve(self, name: str, args: Any, keywords: Any, receiver: Any = None) -> Any:
        """The Numba signature of a call."""
        try:
            bound = self.parameters.bind(*args, **keywords).arguments
        except TypeError as error:
            raise refuse(f"{name}(): {error}") from None
        if not self.is_variadic:
            parameters = self.parameters.parameters.values()
            args = [
                bound[p.name] if p.name in bound else type_of_constant(p.default)
                for p in parameters
            ]
        plan = self._plan([receiver, *args] if self.is_method else args)
        if plan is None:
            return None
        resolved = signature(plan.result, *args, recvr=receiver)
        return resolved if self.is_variadic else resolved.replace(pysig=self.parameters)

    def _plan(self, given: Sequence[Any]) -> Plan | None:
        return self.rule(*(adopted(_without_omitted(t)) for t in given))

    def _lower(self, context: Any, builder: ir.IRBuilder, resolved: Any, args: Any) -> ir.Value:
        plan = self._plan(resolved.args)
        assert plan is not None
        return _run(plan, context, builder, resolved.args, args)


class Callee(types.Callable):
    """The type of a value that kernels call. `operation` is a method of that value."""

    operation: Operation

    def get_call_type(self, context: Any, args: Any, keywords: Any) -> Any:
        return self.operation.resolve(self.name, args, keywords, self)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, resolved: Any) -> Operation:
        return self.operation


def template_for(callee: Any, name: str, operation: Operation, claims: Callable[..., bool]) -> type:
    class Template(AbstractTemplate):
        key, prefer_literal = callee, True
        metadata = {"target": "cuda"}  # noqa: RUF012  (tried before Numba's generic templates)

        def generic(self, args: Any, keywords: Any) -> Any:
            if not claims(*args):
                return None
            return operation.resolve(name, args, keywords, getattr(self, "this", None))

        def get_impl_key(self, resolved: Any) -> Operation:
            return operation

    return Template


def extend(function: Any, owner: Any) -> Callable[[Rule], Rule]:
    """Add a rule to an operator or builtin, for calls with an argument of type class `owner`."""

    def register(rule: Rule) -> Rule:
        def claims(*args: Any) -> bool:
            return any(isinstance(arg, owner) for arg in args)

        template = template_for(function, function.__name__, Operation(rule), claims)
        typing_registry.register_global(function, types.Function(template))
        return rule

    return register


def declare(function: Any, rule: Rule) -> None:
    """Give a Python function of ours a meaning inside kernels."""
    template = template_for(function, function.__name__, Operation(rule), lambda *args: True)
    typing_registry.register_global(function, types.Function(template))


def device_function(rule: Rule) -> Any:
    """A function that exists only inside kernels."""

    @functools.wraps(rule)
    def function(*args: Any, **keywords: Any) -> Any:
        raise TypeError(f"{rule.__name__}() is a device function: call it inside a kernel")

    declare(function, rule)
    return function


def attributes(owner: type) -> Callable[[Callable[[Any, str], Any]], Any]:
    """`lookup(type, name)` gives a Plan for an attribute, an Operation for a method, or None."""

    def register(lookup: Callable[[Any, str], Any]) -> Any:
        @functools.cache
        def method_template(name: str, operation: Operation) -> type:
            return template_for(operation, name, operation, lambda *args: True)

        @typing_registry.register_attr
        class Attributes(AttributeTemplate):
            key = owner

            def generic_resolve(self, receiver: Any, name: str) -> Any:
                found = None if name.startswith("__") else lookup(receiver, name)
                if isinstance(found, Operation):
                    return types.BoundFunction(method_template(name, found), receiver)
                return found and found.result

        @lowering_registry.lower_getattr_generic(owner)
        def lower(context: Any, builder: ir.IRBuilder, receiver: Any, value: Any, name: str) -> Any:
            return _run(lookup(receiver, name), context, builder, [receiver], [value])

        return lookup

    return register


def plan_call(function: Any, *argument_types: Any) -> Plan:
    """A call to anything that a kernel can call, given as itself or as its Numba type."""
    typing = cuda_target.typing_context
    callee = function if isinstance(function, types.Type) else typing.resolve_value_type(function)
    if isinstance(callee, PlainFunction):
        callee = _jitted(callee.function)._numba_type_
    resolved = typing.resolve_function_type(callee, argument_types, {})
    if resolved is None:
        raise refuse(f"{callee} cannot be called with ({', '.join(map(str, argument_types))})")

    def emit(*values: Value, site: Value | None = None) -> ir.Value:
        context, builder = (site or values[0]).context, (site or values[0]).builder
        args = [value.cast(t) for value, t in zip(values, resolved.args, strict=False)]
        args += [context.get_constant_null(t) for t in resolved.args[len(values) :]]  # defaults
        receiver = [context.get_constant_null(resolved.recvr)] if resolved.recvr else []
        return context.get_function(callee, resolved)(builder, receiver + args)

    return Plan(resolved.return_type, emit)


def specialised(choose: Callable[..., Callable[..., Any]]) -> Any:
    """A device function in Python, whose body `choose` picks from the types of its arguments.

    The body names the arguments that it needs at run time.
    """
    names = list(inspect.signature(choose).parameters)
    body_for = functools.cache(lambda *given: inlined(choose(*given)))

    @functools.wraps(choose)
    def rule(*given: Any) -> Plan:
        body = body_for(*given)
        needed = [names.index(name) for name in inspect.signature(body.py_func).parameters]
        call = plan_call(body, *(types.unliteral(given[i]) for i in needed))
        return Plan(
            call.result, lambda *values: call.emit(*(values[i] for i in needed), site=values[0])
        )

    return device_function(rule)


def host_and_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves a Python function as it is, and lets kernels call it."""
    body = inlined(function)
    declare(
        function,
        functools.wraps(function)(lambda *given: plan_call(body, *map(types.unliteral, given))),
    )
    return function
