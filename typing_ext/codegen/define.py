"""Typing and lowering of an operation from one function.

A *rule* takes the types of the arguments, as parameters with the names and defaults that users
see. It returns a `Plan`, or None to leave the call to Numba.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

from llvmlite import ir
from numba import cuda

from ..compat import (
    AbstractTemplate,
    AttributeTemplate,
    BaseContext,
    Signature,
    TypingContext,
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
from .fastmath import writing
from .models import pack, unpack
from .registers import Registers


@dataclass(frozen=True)
class Value:
    """A typed value in the function that is being lowered."""

    context: BaseContext
    builder: ir.IRBuilder
    type: types.Type
    llvm: ir.Value

    def registers(self) -> Registers:
        return unpack(self.builder, self.type, self.llvm)

    def beside(self, numba_type: types.Type, content: "ir.Value | Registers") -> "Value":
        """Return another value in the same function."""
        llvm = pack(numba_type, content) if isinstance(content, Registers) else content
        return Value(self.context, self.builder, numba_type, llvm)

    def cast(self, numba_type: types.Type) -> ir.Value:
        return self.context.cast(self.builder, self.llvm, self.type, numba_type)

    def items(self) -> list["Value"]:
        """Return the items of a tuple."""
        extract = functools.partial(self.builder.extract_value, self.llvm)
        return [self.beside(item, extract(i)) for i, item in enumerate(self.type)]


@dataclass(frozen=True)
class Plan:
    """The result type of a call, and the function that writes its IR.

    `emit` takes a `Value` for each argument, and returns registers or an LLVM value. With
    `needs_site` it first takes a dummy `Value`, which gives a call with no arguments its builder.
    With `follows_fastmath` the call is arithmetic, to which a user's `fastmath=True` applies.
    """

    result: types.Type
    emit: Callable[..., Any] = lambda *values: None
    needs_site: bool = False
    follows_fastmath: bool = False


Rule = Callable[..., Plan | None]
DeviceFunction = Callable[..., Any]  # Its result's type is known only when a kernel is compiled.
TypeT = TypeVar("TypeT", bound=types.Type)
Lookup = Callable[[TypeT, str], "Plan | Operation | None"]
inlined = cuda.jit(device=True, forceinline=True)
jitted = functools.cache(inlined)


def following_fastmath(rule: Rule) -> Rule:
    """Let `fastmath=True` apply to a rule's arithmetic, wherever a user's own code calls it."""

    @functools.wraps(rule)
    def marked(*given: types.Type) -> Plan | None:
        plan = rule(*given)
        return plan and replace(plan, follows_fastmath=True)

    return marked


def type_of_constant(value: object) -> types.Type:
    return types.maybe_literal(value) or typeof(value)


def _without_omitted(numba_type: types.Type) -> types.Type:
    is_omitted = isinstance(numba_type, types.Omitted)
    return type_of_constant(numba_type.value) if is_omitted else numba_type


def _run(
    plan: Plan,
    context: BaseContext,
    builder: ir.IRBuilder,
    given: Sequence[types.Type],
    args: Sequence[ir.Value],
) -> ir.Value:
    """Write a plan's IR for the arguments of one call, and return the result as Numba holds it."""
    values = []
    for numba_type, arg in zip(map(_without_omitted, given), args, strict=True):
        if not isinstance(arg, ir.Value):  # Numba passes an operator's constants unlowered.
            arg = context.get_constant_generic(builder, types.unliteral(numba_type), arg)
        value = Value(context, builder, numba_type, arg)
        ours = adopted(numba_type)
        values.append(value if ours == numba_type else value.beside(ours, value.registers()))
    site = Value(context, builder, types.none, context.get_dummy_value())
    with writing(context, builder, plan.follows_fastmath):
        result = plan.emit(*[site] * plan.needs_site, *values)
    if result is None:
        return context.get_dummy_value()
    return pack(plan.result, result) if isinstance(result, Registers) else result


DIVERSIONS: dict[Hashable, Rule] = {}


def add_diversion(function: Hashable, rule: Rule) -> None:
    """Give a function another rule, for calls with an argument of a `Diverting` type."""
    DIVERSIONS[function] = rule


class Diverting(types.Type):
    """A type that has its own rules for functions which know nothing of it."""

    def rule_for(self, function: Hashable) -> Rule | None:
        return DIVERSIONS.get(function)


class Operation:
    """A rule, lowered under a key of its own. A method's rule takes its receiver first."""

    def __init__(self, rule: Rule, is_method: bool = False, function: Hashable = None) -> None:
        self.rule, self.is_method, self.function = rule, is_method, function or rule
        parameters = list(inspect.signature(rule).parameters.values())
        self.parameters = inspect.Signature(parameters[is_method:])
        self.is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        lowering_registry.lower(self, types.VarArg(types.Any))(self._lower)

    def resolve(
        self,
        name: str,
        args: Sequence[types.Type],
        keywords: Mapping[str, types.Type],
        receiver: types.Type | None = None,
    ) -> Signature | None:
        """Return the Numba signature of a call, or None if the rule leaves it to Numba."""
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

    def _plan(self, given: Sequence[types.Type]) -> Plan | None:
        diverted = (t.rule_for(self.function) for t in given if isinstance(t, Diverting))
        rule = next(diverted, None) or self.rule
        return rule(*(adopted(_without_omitted(t)) for t in given))

    def _lower(
        self,
        context: BaseContext,
        builder: ir.IRBuilder,
        resolved: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        plan = self._plan(resolved.args)
        assert plan is not None
        return _run(plan, context, builder, resolved.args, args)


class Callee(types.Callable):
    """The type of a value that kernels call. `operation` is a method of that value."""

    operation: Operation

    def get_call_type(
        self, context: TypingContext, args: Sequence[types.Type], keywords: Mapping[str, types.Type]
    ) -> Signature | None:
        return self.operation.resolve(self.name, args, keywords, self)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, resolved: Signature) -> Operation:
        return self.operation


def template_for(
    callee: Hashable, name: str, operation: Operation, claims: Callable[..., bool]
) -> type[AbstractTemplate]:
    """Return a typing template that hands to `operation` the calls that `claims` accepts."""

    class Template(AbstractTemplate):
        key, prefer_literal = callee, True
        metadata = {"target": "cuda"}  # noqa: RUF012  (tried before Numba's generic templates)

        def generic(
            self, args: Sequence[types.Type], keywords: Mapping[str, types.Type]
        ) -> Signature | None:
            if not claims(*args):
                return None
            return operation.resolve(name, args, keywords, getattr(self, "this", None))

        def get_impl_key(self, resolved: Signature) -> Operation:
            return operation

    return Template


def extend(
    function: Callable[..., object], owner: type[types.Type] | tuple[type[types.Type], ...]
) -> Callable[[Rule], Rule]:
    """Add a rule to an operator or builtin, for calls with an argument of type class `owner`."""

    def register(rule: Rule) -> Rule:
        def claims(*args: types.Type) -> bool:
            return any(isinstance(arg, owner) for arg in args)

        operation = Operation(rule, function=function)
        template = template_for(function, function.__name__, operation, claims)
        typing_registry.register_global(function, types.Function(template))
        return rule

    return register


def extend_slicing(owner: type[types.Type], rule: Rule) -> None:
    """Let the values of a type class take constant slices, by `rule(type, slice)`.

    Numba gives such a slice to the key "static_getitem" alone, and as a Python value.
    """

    @typing_registry.register
    class Slicing(AbstractTemplate):
        key = "static_getitem"

        def generic(
            self, args: tuple[types.Type, object], keywords: Mapping[str, types.Type]
        ) -> Signature | None:
            plan = isinstance(args[0], owner) and isinstance(args[1], slice) and rule(*args)
            return signature(plan.result, *args) if plan else None

    @lowering_registry.lower("static_getitem", owner, types.SliceLiteral)
    def lower(
        context: BaseContext, builder: ir.IRBuilder, resolved: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        plan = rule(resolved.args[0], args[1])
        assert plan is not None
        return _run(plan, context, builder, resolved.args[:1], args[:1])


def declare(function: Callable[..., object], rule: Rule) -> None:
    """Give a Python function of ours a meaning inside kernels."""
    operation = Operation(rule, function=function)
    template = template_for(function, function.__name__, operation, lambda *args: True)
    typing_registry.register_global(function, types.Function(template))


def device_function(rule: Rule) -> DeviceFunction:
    """Make a function that exists only inside kernels, with the rule's name and docstring."""

    @functools.wraps(rule)
    def function(*args: object, **keywords: object) -> NoReturn:
        raise TypeError(f"{rule.__name__}() is a device function: call it inside a kernel")

    declare(function, rule)
    return function


def attributes(owner: type[TypeT]) -> Callable[[Lookup[TypeT]], Lookup[TypeT]]:
    """Give the values of a type class attributes and methods, through the decorated function.

    `lookup(type, name)` returns a Plan for an attribute, an Operation for a method, or None.
    """

    def register(lookup: Lookup[TypeT]) -> Lookup[TypeT]:
        @functools.cache
        def method_template(name: str, operation: Operation) -> type:
            return template_for(operation, name, operation, lambda *args: True)

        @typing_registry.register_attr
        class Attributes(AttributeTemplate):
            key = owner

            def generic_resolve(self, receiver: TypeT, name: str) -> types.Type | None:
                found = None if name.startswith("__") else lookup(receiver, name)
                if isinstance(found, Operation):
                    return types.BoundFunction(method_template(name, found), receiver)
                return found and found.result

        @lowering_registry.lower_getattr_generic(owner)
        def lower(
            context: BaseContext, builder: ir.IRBuilder, receiver: TypeT, value: ir.Value, name: str
        ) -> ir.Value:
            plan = lookup(receiver, name)
            assert isinstance(plan, Plan)
            return _run(plan, context, builder, [receiver], [value])

        return lookup

    return register


def plan_call(function: Callable[..., object] | types.Type, *argument_types: types.Type) -> Plan:
    """Plan a call to anything that a kernel can call, given as itself or as its Numba type."""
    typing = cuda_target.typing_context
    callee = function if isinstance(function, types.Type) else typing.resolve_value_type(function)
    if isinstance(callee, PlainFunction):
        callee = jitted(callee.function)._numba_type_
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


def specialised(choose: Callable[..., DeviceFunction]) -> DeviceFunction:
    """Make a device function whose Python body `choose` picks from the types of its arguments.

    The body takes only the arguments that it needs at run time, under the same names.
    """
    names = list(inspect.signature(choose).parameters)
    body_for = functools.cache(lambda *given: inlined(choose(*given)))

    @functools.wraps(choose)
    def rule(*given: types.Type) -> Plan:
        body = body_for(*given)
        needed = [names.index(name) for name in inspect.signature(body.py_func).parameters]
        call = plan_call(body, *(types.unliteral(given[i]) for i in needed))
        return Plan(
            call.result, lambda *values: call.emit(*(values[i] for i in needed), site=values[0])
        )

    return device_function(rule)


def host_and_device(function: DeviceFunction) -> DeviceFunction:
    """Let kernels call a Python function, which stays as it is on the host."""
    body = inlined(function)
    declare(
        function,
        functools.wraps(function)(lambda *given: plan_call(body, *map(types.unliteral, given))),
    )
    return function
