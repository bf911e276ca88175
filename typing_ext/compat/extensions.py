"""Hooks for which Numba has no interface. None changes a kernel that compiled without devkit."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numba.cuda import types
from numba.cuda.core import errors, typeinfer
from numba.cuda.core.imputils import builtin_registry
from numba.cuda.cudadrv import nvvm
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.extending import core_models, register_model
from numba.cuda.typing import make_concrete_template
from numba.cuda.typing.context import BaseContext
from numba.cuda.typing.templates import make_callable_template


class PlainFunction(types.Callable):
    """An undecorated Python function. A kernel may hand it to devkit, and still not call it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        super().__init__(f"function({function.__qualname__} at {id(function):#x})")

    def get_call_type(self, context: Any, args: Any, keywords: Any) -> Any:
        name = self.function.__name__
        raise errors.TypingError(f"Untyped global name '{name}': it needs @cuda.jit to be called")

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), False

    def get_impl_key(self, signature: Any) -> Any:
        return self.function


register_model(PlainFunction)(core_models.OpaqueModel)
builtin_registry.lower_constant(PlainFunction)(lambda context, *_: context.get_dummy_value())


def wrap_method(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function gets the original method first."""

    def replace(wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, functools.partialmethod(wrapper, getattr(owner, name)))

    return replace


@wrap_method(typeinfer.TypeInferer, "resolve_value_type")
def _type_plain_functions(self: Any, original: Any, instruction: Any, value: Any) -> Any:
    try:
        return original(self, instruction, value)
    except errors.TypingError:
        if not inspect.isfunction(value):
            raise
        return PlainFunction(value)


@wrap_method(CUDADispatcher, "get_call_template")
def _prefer_the_same_types(self: Any, original: Any, args: Any, keywords: Any) -> Any:
    """An exact conversion ties with no conversion, so float32x2 could get complex64's code."""
    template, parameters, args, keywords = original(self, args, keywords)
    if same := [case for case in template.cases if case.args == tuple(args)]:
        template = make_concrete_template(template.__name__, template.key, same)
    return template, parameters, args, keywords


def marshal_in_plain_launches(
    prepare_args: Callable[..., tuple[Any, Any]], needs_it: Callable[[Any], bool]
) -> None:
    """Adds an argument extension to each kernel with a parameter that needs it, in a tuple too."""
    marshaller = SimpleNamespace(prepare_args=prepare_args)

    def holds_one(numba_type: Any) -> bool:
        items = numba_type if isinstance(numba_type, types.BaseTuple) else ()
        return needs_it(numba_type) or any(map(holds_one, items))

    @wrap_method(CUDADispatcher, "add_overload")
    def _add(self: Any, original: Any, kernel: Any, parameters: Any) -> None:
        if any(map(holds_one, parameters)):
            kernel.extensions = [marshaller, *kernel.extensions]
        original(self, kernel, parameters)


def when_typing_starts(action: Callable[[], None]) -> None:
    """For hooks into modules that Numba loads with its first compile, and that load slowly."""
    once = functools.cache(action)

    @wrap_method(typeinfer.TypeInferer, "build_constraint")
    def _first(self: Any, original: Any) -> None:
        once()
        original(self)


def when_a_module_attribute_has_no_type(explain: Callable[[Any, str], None]) -> None:
    """`explain(module, name)` may raise. Numba would say that there is no such attribute."""

    @wrap_method(BaseContext, "resolve_module_constants")
    def _resolve(self: Any, original: Any, module: Any, name: str) -> Any:
        if (resolved := original(self, module, name)) is None:
            explain(module.pymod, name)
        return resolved


def when_marked_as_kernel(action: Callable[[Any], None]) -> None:
    """`action` gets the llvmlite function, with its final parameters."""
    mark = nvvm.set_cuda_kernel

    def mark_and_act(function: Any) -> None:
        mark(function)
        action(function)

    nvvm.set_cuda_kernel = mark_and_act


def add_printer(type_class: type, printer: Callable[..., Any]) -> None:
    """`printer(print_item, type, context, builder, value)` gives a format and its values."""

    def register() -> None:
        from numba.cuda.printimpl import print_item

        print_item.register(type_class)(functools.partial(printer, print_item))

    when_typing_starts(register)


def extend_atomic_add(template: type) -> None:
    """cuda.atomic.add is typed as an attribute of a module, with one fixed template."""

    def register() -> None:
        from numba.cuda import cudadecl

        template.key = cudadecl.Cuda_atomic_add.key  # type: ignore[attr-defined]
        both = types.Function([cudadecl.Cuda_atomic_add, template])
        cudadecl.CudaAtomicTemplate.resolve_add = lambda self, module: both

    when_typing_starts(register)


def when_an_atomic_is_typed(action: Callable[[types.Type], None]) -> None:
    """Call `action` with the array's type, for each use of a function of `cuda.atomic`."""

    def announce(self: Any, original: Any, args: Any, keywords: Any) -> Any:
        action(args[0] if args else types.none)
        return original(self, args, keywords)

    def register() -> None:
        from numba.cuda import cudadecl

        for name, template in vars(cudadecl).items():
            if name.startswith("Cuda_atomic_"):
                wrap_method(template, "generic")(announce)

    when_typing_starts(register)


@when_typing_starts
def _allow_arrays_of_bfloat16() -> None:
    """Numba refuses it as the dtype of a shared or local array. In the IR it is a float16."""
    from numba.cuda import cudaimpl

    allocate = cudaimpl._generic_array

    def as_float16(
        context: Any, builder: Any, shape: Any, dtype: Any, *args: Any, **keywords: Any
    ) -> Any:
        dtype = types.float16 if dtype == types.bfloat16 else dtype
        return allocate(context, builder, shape, dtype, *args, **keywords)

    cudaimpl._generic_array = as_float16


@builtin_registry.lower("array.view", types.Array, types.TypeRef)
def _view_as_numba_type(context: Any, builder: Any, resolved: Any, args: Any) -> Any:
    """Numba types this call, and lowers it only for a NumPy dtype."""
    by_dtype = resolved.return_type(resolved.args[0], types.DType(resolved.return_type.dtype))
    return context.get_function("array.view", by_dtype)(builder, args)


def extend_scalar_constructors(owners: tuple[type, ...]) -> None:
    """Lets np.float32(x) and its kin take these types, where they convert."""

    def register() -> None:
        from numba.cuda.typing.builtins import NumberClassAttribute

        @wrap_method(NumberClassAttribute, "resolve___call__")
        def _resolve(self: Any, original: Any, number_class: Any) -> Any:
            target, function = number_class.instance_type, original(self, number_class)

            def typer(val: Any) -> Any:
                converts = isinstance(val, owners) and self.context.can_convert(val, target)
                return target if converts else None

            return types.Function([*function.templates, make_callable_template(target, typer)])

    when_typing_starts(register)
