"""`matmul`."""

import operator
from typing import Any

from ..epilogs.chain import Epilog, optional_epilog, require_epilog
from ..memory.sizes import parse_amount
from ..mx.array import MXArray
from ..mx.formats import DType
from ..mx.per_tensor import FP8Array
from ..mx.target import wrapped
from ..rows.operations import mx_dtype
from ..runtime import arrays, checks
from ..runtime.device import driver
from ..runtime.replay import Outcome, forget, produce
from ..tools.autotune import autotune, is_enabled, shape_class
from . import choice, gating
from .job import Settings
from .planning import Request, plan
from .scaling import Chains

_DEFAULT_SETTINGS = Settings()


def _class_of(*args: Any) -> Any:
    *operands, request = args
    options = request.kinds, request.dtype, request.pairs, request.settings.fast_accumulation
    return shape_class(operands), repr(options), request.settings.sm_count


@autotune(
    [{"method": method} for method in choice.METHODS],
    key=_class_of,
    restore=["epilog", "out"],
    search=False,
)
def _trial(
    a: Any,
    a_scales: Any,
    b: Any,
    b_scales: Any,
    epilog: Epilog,
    out: Any,
    request: Request,
    method: Any,
) -> None:
    produce(_try, (a, a_scales, b, b_scales), epilog, (), (out,), request, method)


def _try(*args: Any) -> Outcome:
    return _run(*args, is_forced=True)


def _run(*args: Any, is_forced: bool = False) -> Outcome:
    *planned, method = args
    job, source, results = plan(*planned)
    if is_forced and not choice.can_run(job, method):
        raise ValueError(f"{method} cannot do this product")
    if all(job.out.shape):
        choice.run(job, method)
    if job.settings.allocate and job.workspace and job.like.device is not None:
        driver.synchronize(job.like.stream)  # The caller's allocator may know nothing of streams.
        return Outcome(source, results, [])
    return Outcome(source, results, job.launches, job.workspace)


def _multiply(*args: Any) -> Outcome:
    """The last of `args` only tells repetitions apart."""
    return _run(*args[:-1], _trial.config(*args[:-1])["method"])


def _parts(value: Any) -> tuple[Any, Any, Any, list[Any]]:
    """Its data, MX scales, kind and plain scales."""
    if isinstance(value, MXArray):
        return value.data, value.scales, (value.format, value.layout, value.axis, value.length), []
    if isinstance(value, FP8Array):
        return value.data, None, value.format, [value.scale]
    return value, None, None, []


def checked_settings(fast_accumulation: Any, memory_limit: Any, sm_count: Any) -> Settings:
    limit = None if memory_limit is None else parse_amount("memory_limit", memory_limit)
    if limit and limit.share:
        raise ValueError(f"memory_limit must be a size, not the share {memory_limit!r}")
    if sm_count is not None and operator.index(sm_count) < 1:
        raise ValueError(f"sm_count must be at least 1, not {sm_count}")
    return Settings(bool(fast_accumulation), limit.bytes if limit else None, sm_count)


def multiply(
    a: Any, b: Any, stages: dict[str, Any], out: Any, dtype: Any, settings: Settings, tune: bool
) -> Any:
    """`stages` has `matmul`'s arguments from `epilog` to `pairs`, or the first alone."""
    (a_data, a_blocks, a_kind, a_scales), (b_data, b_blocks, b_kind, b_scales) = (
        _parts(a),
        _parts(b),
    )
    chain: Any = optional_epilog(stages["epilog"])
    gate = pairs = None
    if len(stages) > 1 or a_scales or b_scales:
        if stages.get("gate") is not None:
            gate, pairs = require_epilog("gate", stages["gate"]), stages["pairs"]
        for scales, name in ((a_scales, "a_scale"), (b_scales, "b_scale")):
            if stages.get(name) is not None:
                scales.append(stages[name])
        numbers = stages.get("alpha", 1), stages.get("c"), stages.get("beta", 1)
        chain = Chains(a_scales, b_scales, *numbers, optional_epilog(gate), chain)
    if out is not None or dtype is not None:  # The usual call saves the time.
        dtype = mx_dtype(out, dtype) or dtype
    request = Request((a_kind, b_kind), dtype, pairs, settings)
    inputs = a_data, a_blocks, b_data, b_blocks
    if tune:
        plan(*inputs, chain, out, request)  # Bad arguments are no failed configuration.
        _trial.tune(*inputs, chain, out, request)
        forget(_multiply)
    switches = choice.forces_float32(), is_enabled()
    made = produce(_multiply, inputs, chain, (), (out,), request, switches)
    if out is not None:
        return out
    if isinstance(dtype, DType):
        columns = (b.shape if b_blocks is not None else arrays.shape_of(b_data))[-1]
        return wrapped(made[0], made[1], dtype, -1, columns // 2 if pairs else columns)
    return made[0]


def matmul(
    a: Any,
    b: Any,
    epilog: Any = None,
    out: Any = None,
    dtype: Any = None,
    *,
    alpha: Any = 1,
    c: Any = None,
    beta: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    gate: Any = None,
    pairs: str = "halves",
    fast_accumulation: bool = False,
    memory_limit: Any = None,
    sm_count: int | None = None,
    tune: bool = False,
) -> Any:
    """epilog(alpha * a_scale * b_scale * (a @ b) + beta * c), as an array of a's kind.

    `a` and `b` are arrays, `MXArray`s or `FP8Array`s; `dtype` may be an `mx.DType`. With `gate`,
    the columns pair up as `pairs` says, and the epilog sees gate(first) * second. `tune` times
    every kernel now, for this call and later ones like it.
    """
    stages, settings = {"epilog": epilog}, _DEFAULT_SETTINGS
    is_plain = c is beta is a_scale is b_scale is gate is None and pairs == "halves"
    if not (is_plain and type(alpha) is int and alpha == 1):
        checks.require_choice("pairs", pairs, gating.PAIRS)
        if c is None and beta:
            raise ValueError(f"beta is {beta}, and there is no c")
        stages |= {"alpha": alpha, "c": c, "beta": 1 if beta is None else beta}
        stages |= {"a_scale": a_scale, "b_scale": b_scale, "gate": gate, "pairs": pairs}
    if fast_accumulation or memory_limit is not None or sm_count is not None:
        settings = checked_settings(fast_accumulation, memory_limit, sm_count)
    return multiply(a, b, stages, out, dtype, settings, tune)
