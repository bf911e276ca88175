"""Hooks for which Numba has no interface.

A hook is a list of listeners, a function that subscribes to it, and the wrapper that serves it.
`patches.py` puts the wrappers in place.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.core import errors
from numba.cuda.core.base import BaseContext
from numba.cuda.core.imputils import builtin_registry
from numba.cuda.core.ir import Inst
from numba.cuda.core.typeinfer import TypeInferer
from numba.cuda.dispatcher import CUDADispatcher, _Kernel
from numba.cuda.extending import core_models, register_model
from numba.cuda.np.numpy_support import FROM_DTYPE
from numba.cuda.typing.context import BaseContext as TypingContext
from numba.cuda.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    Signature,
    make_callable_template,
)
from numba.cuda.typing.typeof import typeof_impl

PrintedValue = tuple[str, list[ir.Value]]  # a printf format, and the values that it takes


class PlainFunction(types.Callable):
    """The type of an undecorated function, which a kernel may hand to devkit but not call."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        super().__init__(f"function({function.__qualname__} at {id(function):#x})")

    def get_call_type(
        self, context: TypingContext, args: Sequence[types.Type], keywords: Mapping[str, types.Type]
    ) -> NoReturn:
        name = self.function.__name__
        raise errors.TypingError(f"Untyped global name '{name}': it needs @cuda.jit to be called")

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), False

    def get_impl_key(self, signature: Signature) -> Callable[..., object]:
        return self.function


register_model(PlainFunction)(core_models.OpaqueModel)
builtin_registry.lower_constant(PlainFunction)(lambda context, *_: context.get_dummy_value())


def type_plain_functions(
    original: Callable[..., types.Type], inferer: TypeInferer, instruction: Inst, value: object
) -> types.Type:
    """Return a global's type, which is a `PlainFunction` for a function that Numba refuses."""
    try:
        return original(inferer, instruction, value)
    except errors.TypingError:
        if not inspect.isfunction(value):
            raise
        return PlainFunction(value)


_pending_actions: list[Callable[[], object]] = []


def when_typing_starts(action: Callable[[], object]) -> None:
    """Call `action` once, when Numba next types a function and so has loaded its slow modules."""
    _pending_actions.append(action)


def run_pending_actions(original: Callable[..., None], inferer: TypeInferer) -> None:
    while _pending_actions:
        _pending_actions[0]()  # One that raises stays, so that no later compile goes without it.
        del _pending_actions[0]
    original(inferer)


@dataclass(frozen=True)
class _Marshaller:
    """An argument extension of Numba's, with a test for the parameter types that need it."""

    prepare_args: Callable[..., tuple[types.Type, object]]
    needs_it: Callable[[types.Type], bool]

    def serves(self, numba_type: types.Type) -> bool:
        items = numba_type if isinstance(numba_type, types.BaseTuple) else ()
        return self.needs_it(numba_type) or any(map(self.serves, items))


_marshallers: list[_Marshaller] = []


def marshal_in_plain_launches(
    prepare_args: Callable[..., tuple[types.Type, object]], needs_it: Callable[[types.Type], bool]
) -> None:
    """Add an argument extension to each kernel with a parameter that needs it, even in a tuple."""
    _marshallers.append(_Marshaller(prepare_args, needs_it))


def attach_marshallers(
    original: Callable[..., None],
    kernel: CUDADispatcher,
    loaded: _Kernel,
    parameters: Sequence[types.Type],
) -> None:
    if needed := [m for m in _marshallers if any(map(m.serves, parameters))]:
        # Numba's own cache pickles a kernel's extensions, so they hold nothing more than this.
        ours = [SimpleNamespace(prepare_args=m.prepare_args) for m in needed]
        loaded.extensions = [*ours, *loaded.extensions]
    original(kernel, loaded, parameters)


_untyped_attribute_listeners: list[Callable[[ModuleType, str], None]] = []


def when_a_module_attribute_has_no_type(explain: Callable[[ModuleType, str], None]) -> None:
    """Call `explain(module, name)`, which may raise a better error than "no such attribute"."""
    _untyped_attribute_listeners.append(explain)


def announce_untyped_attribute(
    original: Callable[..., types.Type | None],
    context: TypingContext,
    module: types.Module,
    name: str,
) -> types.Type | None:
    if (resolved := original(context, module, name)) is None:
        for explain in _untyped_attribute_listeners:
            explain(module.pymod, name)
    return resolved


_kernel_listeners: list[Callable[[ir.Function], None]] = []


def when_marked_as_kernel(action: Callable[[ir.Function], None]) -> None:
    """Call `action` with each kernel's llvmlite function, once that has its final parameters."""
    _kernel_listeners.append(action)


def announce_kernel(original: Callable[[ir.Function], None], function: ir.Function) -> None:
    original(function)
    for action in _kernel_listeners:
        action(function)


def remember_the_library(
    original: Callable[[CUDACodeLibrary, ir.Module], None],
    library: CUDACodeLibrary,
    module: ir.Module,
) -> None:
    original(library, module)
    module.library = library


def modules_of(kernel: ir.Function) -> list[ir.Module]:
    """Return a kernel's module, and those of all the functions that it calls."""
    return list(kernel.module.library.modules)


def limit_registers(kernel: ir.Function, most: int) -> None:
    """Lower a kernel's `max_registers` to `most`, which also binds the functions that it calls."""
    library = kernel.module.library
    library._max_registers = min(most, library._max_registers or most)


_atomic_listeners: list[Callable[[types.Type], None]] = []


def when_an_atomic_is_typed(action: Callable[[types.Type], None]) -> None:
    """Call `action` with the array's type, for each use of a function of `cuda.atomic`."""
    _atomic_listeners.append(action)


def announce_atomic(
    original: Callable[..., Signature | None],
    template: AbstractTemplate,
    args: Sequence[types.Type],
    keywords: Mapping[str, types.Type],
) -> Signature | None:
    for action in _atomic_listeners:
        action(args[0] if args else types.none)
    return original(template, args, keywords)


_atomic_add_templates: list[type[AbstractTemplate]] = []


def extend_atomic_add(template: type[AbstractTemplate]) -> None:
    """Add a typing template, whose key must be `cuda.atomic.add`, beside Numba's own."""
    _atomic_add_templates.append(template)


def add_atomic_templates(
    original: Callable[..., types.Function], attributes: AttributeTemplate, module: types.Module
) -> types.Function:
    return types.Function([*original(attributes, module).templates, *_atomic_add_templates])


_constructor_sources: list[type[types.Type]] = []


def extend_scalar_constructors(owners: tuple[type[types.Type], ...]) -> None:
    """Let np.float32(x) and the like take values of these type classes, where they convert."""
    _constructor_sources.extend(owners)


_constructor_templates: list[Callable[[types.Type], type[AbstractTemplate]]] = []


def type_scalar_constructors(template_for: Callable[[types.Type], type[AbstractTemplate]]) -> None:
    """Give np.float32 and the like another typing template each, made from its scalar type."""
    _constructor_templates.append(template_for)


def add_constructor_template(
    original: Callable[..., types.Function],
    attributes: AttributeTemplate,
    number_class: types.NumberClass,
) -> types.Function:
    target, function = number_class.instance_type, original(attributes, number_class)

    def typer(val: types.Type) -> types.Type | None:
        is_ours = isinstance(val, tuple(_constructor_sources))
        converts = is_ours and (
            target == types.boolean or attributes.context.can_convert(val, target)
        )
        return target if converts else None

    others = (template_for(target) for template_for in _constructor_templates)
    return types.Function([*function.templates, make_callable_template(target, typer), *others])


def add_printer(type_class: type[types.Type], printer: Callable[..., PrintedValue]) -> None:
    """Let kernels print a type, through `printer(print_item, type, context, builder, value)`."""

    def register() -> None:
        from numba.cuda.printimpl import print_item

        print_item.register(type_class)(functools.partial(printer, print_item))

    when_typing_starts(register)


def type_values_as(kind: type, type_of: Callable[..., types.Type]) -> None:
    """Let kernels use the instances of another library's class, with the types of `type_of`."""
    typeof_impl.register(kind)(lambda value, context: type_of(value))


def add_dtype(dtype: np.dtype[Any], numba_type: types.Type) -> None:
    """Let Numba type arrays of a NumPy dtype, unless it already can."""
    FROM_DTYPE.setdefault(dtype, numba_type)


@builtin_registry.lower("array.view", types.Array, types.TypeRef)
def _view_as_numba_type(
    context: BaseContext, builder: ir.IRBuilder, resolved: Signature, args: Sequence[ir.Value]
) -> ir.Value:
    """Lower `array.view(type)`, which Numba types, but lowers only for a NumPy dtype."""
    by_dtype = resolved.return_type(resolved.args[0], types.DType(resolved.return_type.dtype))
    return context.get_function("array.view", by_dtype)(builder, args)
