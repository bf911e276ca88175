"""Handing a call to torch, where autograd records it or torch.compile traces it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from typing_ext.core.errors import DTypeError

from .arrays.checks import GradientError
from .arrays.tensors import is_tracing

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
OPERATIONS: dict[str, Callable[..., object]] = {}
DEFAULTS: dict[str, dict[str, object]] = {}


def _is_autocasting() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and any(map(torch.is_autocast_enabled, ("cuda", "cpu"))))


def _starts_with_a_gradient(first: object = None, second: object = None) -> bool:
    """Spot the usual call that records. Any other shows when it is planned, which takes longer."""
    is_tracked = getattr(first, "requires_grad", False) or getattr(second, "requires_grad", False)
    return is_tracked is True and "torch" in sys.modules and sys.modules["torch"].is_grad_enabled()


def known_to_torch(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate an operation that has a rule in `devkit.gradients`, under the same name.

    An ordinary call goes straight through, so that it neither imports torch nor waits for it.
    """
    parameters, name = inspect.signature(function).parameters, function.__name__
    names = tuple(parameters)
    OPERATIONS[name] = function
    DEFAULTS[name] = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
    required = [key for key in names if key not in DEFAULTS[name]]
    most = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values())

    @functools.wraps(function)
    def operation(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if not (is_tracing() or _starts_with_a_gradient(*args[:2])):
            try:
                return function(*args, **keywords)
            except GradientError:
                pass
            except DTypeError:  # Autocast may settle a product of two float types.
                if name != "matmul" or not _is_autocasting():
                    raise
        import devkit.gradients.calls  # This layer lies above, and imports torch.

        given = {**{names[i]: value for i, value in enumerate(args[:most])}, **keywords}
        wrong = [key for key in required if key not in given]
        wrong += [key for key in keywords if key not in names]
        if wrong or len(given) < len(args) + len(keywords):
            return function(*args, **keywords)  # Python raises its usual error.
        return devkit.gradients.calls.call(name, given)  # type: ignore[return-value]

    return operation
