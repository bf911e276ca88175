"""Handing a call to torch, where autograd records it or torch.compile traces it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from typing_ext.core.errors import DTypeError

from .arrays.checks import GradientError
from .arrays.tensors import is_tracing

Parameters, Result = ParamSpec("Parameters"), TypeVar("Result")


def _is_autocasting() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and any(map(torch.is_autocast_enabled, ("cuda", "cpu"))))


def known_to_torch(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate an operation that has a rule in `devkit.gradients`, under the same name.

    An ordinary call goes straight through, so that it neither imports torch nor waits for it.
    """
    parameters, name = inspect.signature(function).parameters, function.__name__
    names = tuple(parameters)
    defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty}

    @functools.wraps(function)
    def operation(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if not is_tracing():
            try:
                return function(*args, **keywords)
            except GradientError:
                pass
            except DTypeError:  # Autocast may settle a product of two float types.
                if name != "matmul" or not _is_autocasting():
                    raise
        import devkit.gradients.calls  # This layer lies above, and imports torch.

        given = {**defaults, **{names[i]: value for i, value in enumerate(args)}, **keywords}
        return devkit.gradients.calls.call(name, given)  # type: ignore[no-any-return]

    return operation
