"""Every attribute of Numba or NumPy that importing devkit replaces, in one table.

No patch changes the code of a kernel that compiled without devkit. To add one, write its wrapper
in the module that has that job, and add a row here.

These changes have no row, because they replace nothing for the whole life of the process:

- Typing rules, lowerings, data models, printers and dtypes are added to Numba's registries.
- Code generation adjusts single llvmlite objects, for syntax that llvmlite cannot print.
- `devkit/memory/hooks.py` patches single device and context objects, once the allocator is on.
- `devkit.testing` replaces Numba's host interface, only inside `emulated()`.
"""

import fnmatch
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np

from . import assembly, dependencies, exact_floats, extensions, inference, workarounds


@dataclass(frozen=True)
class Patch:
    """One replaced attribute.

    `owner` is "module" or "module:Class", and a * in the class's name matches several classes.
    `replacement` is called with the original function, followed by that function's arguments.
    With `is_fallback` it is instead installed as it is, and only if the attribute is missing.
    A patch waits for the first "typing" if its module is one that Numba loads only to compile.
    """

    owner: str
    attribute: str
    replacement: Callable[..., object]
    when: Literal["import", "typing"]
    why: str
    is_fallback: bool = False

    def find_owners(self) -> list[ModuleType | type]:
        """Import the module, and return it or the classes in it that `owner` names."""
        module_name, _, pattern = self.owner.partition(":")
        module = importlib.import_module(module_name)
        if not pattern:
            return [module]
        return [getattr(module, name) for name in fnmatch.filter(vars(module), pattern)]


PATCHES = (
    # Faults of numba-cuda 0.30.
    Patch(
        "numpy",
        "row_stack",
        np.vstack,
        when="import",
        why="NumPy 2.5 removed this alias, which numba-cuda reads on its first compile.",
        is_fallback=True,
    ),
    Patch(
        "numba.cuda.dispatcher",
        "get_current_device",
        workarounds.assume_a_device,
        when="import",
        why="Lowering needs no GPU, but asks one for a capability that the IR does not depend on.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher",
        "compile",
        workarounds.compile_or_declare,
        when="import",
        why="A kernel with an explicit signature is loaded as it is decorated, which needs a GPU.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher",
        "disable_compile",
        workarounds.disable_compile_of_declared,
        when="import",
        why="Numba insists on a compiled overload here, and without a GPU a kernel has none.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher",
        "get_call_template",
        workarounds.prefer_the_same_types,
        when="import",
        why="An exact conversion ties with no conversion, so float32x2 could get complex64's code.",
    ),
    Patch(
        "numba.cuda.cudadrv.driver",
        "_workaround_for_datetime",
        workarounds.view_ml_dtypes_as_integers,
        when="import",
        why="Copies go through the buffer protocol, which has no code for bfloat16 or FP8.",
    ),
    Patch(
        "numba.cuda.debuginfo:DIBuilder",
        "_var_type",
        workarounds.describe_empty_tuples,
        when="import",
        why="Line information divides by the size of a tuple's items, and an epilog may have none.",
    ),
    Patch(
        "numba.cuda.cudaimpl",
        "_generic_array",
        workarounds.allocate_bfloat16_as_float16,
        when="typing",
        why="Numba refuses bfloat16 as the dtype of a shared or local array.",
    ),
    # Additions for which Numba has no interface.
    Patch(
        "numba.cuda.core.typeinfer:TypeInferer",
        "resolve_value_type",
        extensions.type_plain_functions,
        when="import",
        why="A kernel may name an undecorated function, to hand it to devkit.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher",
        "compile_device",
        assembly.keep_the_types,
        when="import",
        why="`summary` reads the types of device functions, and a kernel keeps only their code.",
    ),
    Patch(
        "numba.cuda.cudadrv.nvvm",
        "compile_ir",
        exact_floats.protect_from_fastmath,
        when="import",
        why="NVVM applies fastmath to a whole kernel, and devkit's functions must keep their bits.",
    ),
    # Hooks. Each serves the listeners that subscribe through the function that it names.
    Patch(
        "numba.cuda.core.typeinfer:TypeInferer",
        "build_constraint",
        extensions.run_pending_actions,
        when="import",
        why="`when_typing_starts` defers work that would slow the import, such as the rows here.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher",
        "add_overload",
        extensions.attach_marshallers,
        when="import",
        why="`marshal_in_plain_launches` lets kernel[grid, block](...) take devkit's values.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher",
        "compile_device",
        dependencies.announce_device_function,
        when="import",
        why="`before_freezing_globals` shows the cache the globals that a device function keeps.",
    ),
    Patch(
        "numba.cuda.typing.templates:_OverloadFunctionTemplate",
        "_build_impl",
        dependencies.announce_overload,
        when="import",
        why="`before_freezing_globals` also reports an @overload, whose result Numba keeps.",
    ),
    Patch(
        "numba.cuda.typing.templates:_IntrinsicTemplate",
        "generic",
        dependencies.announce_intrinsic,
        when="import",
        why="`before_freezing_globals` also reports an @intrinsic, whose result Numba keeps.",
    ),
    Patch(
        "numba.cuda.typing.context:BaseContext",
        "resolve_module_constants",
        extensions.announce_untyped_attribute,
        when="import",
        why="`when_a_module_attribute_has_no_type` explains a host function's use in a kernel.",
    ),
    Patch(
        "numba.cuda.core.typeinfer:CallConstraint",
        "resolve",
        inference.type_call,
        when="import",
        why="`type_calls_through` lets a constant expression stand where a literal is needed.",
    ),
    Patch(
        "numba.cuda.core.typed_passes",
        "type_inference_stage",
        inference.type_again_after_rewriting,
        when="import",
        why="`when_typing_fails` copies a loop's body where its variable must be constant.",
    ),
    Patch(
        "numba.cuda.cudadrv.nvvm",
        "set_cuda_kernel",
        extensions.announce_kernel,
        when="import",
        why="`when_marked_as_kernel` lets tensor maps and clusters annotate the finished kernel.",
    ),
    Patch(
        "numba.cuda.codegen:CUDACodeLibrary",
        "add_ir_module",
        extensions.remember_the_library,
        when="import",
        why="`modules_of` shows a finished kernel what the functions that it calls have noted.",
    ),
    Patch(
        "numba.cuda.cudadecl:Cuda_atomic_*",
        "generic",
        extensions.announce_atomic,
        when="typing",
        why="`when_an_atomic_is_typed` tells an epilog that a stage writes to its operand.",
    ),
    Patch(
        "numba.cuda.cudadecl:CudaAtomicTemplate",
        "resolve_add",
        extensions.add_atomic_templates,
        when="typing",
        why="`extend_atomic_add` adds types to cuda.atomic.add, which has one fixed template.",
    ),
    Patch(
        "numba.cuda.typing.builtins:NumberClassAttribute",
        "resolve___call__",
        extensions.add_constructor_template,
        when="typing",
        why="`extend_scalar_constructors` lets np.float32(x) and the like take devkit's scalars.",
    ),
)


def install() -> None:
    """Apply each patch, now or when typing first starts. Call this once."""
    for patch in PATCHES:
        if patch.when == "import":
            apply(patch)
        else:
            extensions.when_typing_starts(functools.partial(apply, patch))


def apply(patch: Patch) -> None:
    owners = patch.find_owners()
    if not owners:
        raise ImportError(f"devkit patches {patch.owner}, which this numba-cuda does not have")
    for owner in owners:
        if not patch.is_fallback:
            original = getattr(owner, patch.attribute)
            setattr(owner, patch.attribute, _wrapped(original, patch.replacement))
        elif patch.attribute not in vars(owner):
            setattr(owner, patch.attribute, patch.replacement)


def _wrapped(
    original: Callable[..., object], wrapper: Callable[..., object]
) -> Callable[..., object]:
    @functools.wraps(original)
    def patched(*args: Any, **keywords: Any) -> object:
        return wrapper(original, *args, **keywords)

    return patched
