"""The public `matmul`, and the tuning of its choice of a kernel."""

import operator
from collections.abc import Hashable
from typing import Any, Literal, get_args

import numpy as np

from ..environment import AUTOTUNE, FORCE_FP32, parse_amount
from ..epilogs.chain import EpilogLike, optional_epilog
from ..mx.array import MXArray
from ..mx.target import ResultType
from ..runtime import arrays
from ..runtime.arrays import ArrayLike, checks
from ..runtime.calls import forget_plans, plan_of, run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.recording import known_to_torch
from ..tools.autotune import autotune, shape_class
from . import choice
from .configs import Config
from .gating import Gate, Pairs, gate_of
from .groups import check_ends_on_the_host
from .job import Settings
from .launchers import add_product
from .operands import Factor
from .planning import Product, checked_job
from .scaling import Scale, Scaling, as_int32

Options = tuple[ResultType, Pairs, Settings]
Precision = Literal["tf32"]
_DEFAULT_SETTINGS = Settings()


def _class_of(product: Product, written: object, options: Options) -> Hashable:
    """Return what the products that share a tuning result have in common."""
    dtype, pairs, settings = options
    forms = [getattr(x, "_parts", [None])[0] for x in (product.a, product.b)]
    return shape_class(product), repr(
        (forms, dtype, pairs, settings.fast_accumulation, settings.sm_count, settings.allows_tf32)
    )


@autotune(
    [{"config": c} for c in choice.CANDIDATES], key=_class_of, restore=["written"], search=False
)
def _trial(product: Product, written: object, options: Options, config: Config | None) -> None:
    run(_plan_trial, (product,), (options, FORCE_FP32.read(), config))


def _plan_trial(
    target: Target, product: Product, options: Options, forces_float32: bool, config: Config | None
) -> LaunchPlan:
    job = checked_job(target, product, *options)
    if job.has_work:
        chosen = choice.choose(job, config, forces_float32)
        if config not in (None, chosen):
            raise ValueError(f"{config} cannot do this product")
        add_product(job, chosen)
    return job.plan


def plan_matmul(
    target: Target, product: Product, options: Options, forces_float32: bool, follows_tuning: bool
) -> LaunchPlan:
    """Return the plan for a product, with the tuned config if there is one."""
    job = checked_job(target, product, *options)
    if job.has_work:
        tuned = follows_tuning and _trial._found((target, _class_of(product, None, options)))
        add_product(job, choice.choose(job, tuned["config"] if tuned else None, forces_float32))
    return job.plan


def multiply(product: Product, options: Options, tune: bool = False) -> Any:
    """Run a product whose options are checked, and return its result. `tune` times it first."""
    arguments, switched = (product,), (options, FORCE_FP32.read(), AUTOTUNE.read())
    if tune:
        plan_of(plan_matmul, arguments, switched)  # Bad arguments are no failed configuration.
        _trial.tune(product, (product.epilog, product.gate, product.out), options)
        forget_plans()
    return run(plan_matmul, arguments, switched, product.out)


def checked_settings(
    fast_accumulation: bool,
    memory_limit: int | str | None,
    sm_count: int | None,
    precision: Precision | None,
) -> Settings:
    if precision is not None:
        checks.require_choice("precision", precision, get_args(Precision))
    limit = None if memory_limit is None else parse_amount("memory_limit", memory_limit)
    if limit and limit.share:
        raise ValueError(f"memory_limit must be a size, not the share {memory_limit!r}")
    count = None if sm_count is None else operator.index(sm_count)
    if count is not None and count < 1:
        raise ValueError(f"sm_count must be at least 1, not {sm_count}")
    return Settings(
        bool(fast_accumulation), limit.bytes if limit else None, count, None, bool(precision)
    )


def _has_integers_only(a: Factor, *factors: object) -> bool:
    """Return whether `a` is int8 and no number is a float, so that the result can be exact."""
    if any(isinstance(x, (float, np.floating)) for x in factors):
        return False
    return arrays.is_array(a) and arrays.outline("a", a)[0] == np.int8


def checked_scaling(
    a: Factor,
    alpha: complex,
    a_scale: Scale | None,
    b_scale: Scale | None,
    c: ArrayLike | None,
    beta: complex | None,
) -> Scaling:
    if c is None and beta:
        raise ValueError(f"beta is {beta}, and there is no c")
    scaling = Scaling.of(alpha, a_scale, b_scale, c, 1 if beta is None else beta)
    if _has_integers_only(a, alpha, beta, a_scale, b_scale):
        return scaling._replace(factor=as_int32(scaling.factor), beta=as_int32(scaling.beta))
    return scaling


@known_to_torch
def matmul(
    a: Factor,
    b: Factor,
    epilog: EpilogLike | None = None,
    out: ArrayLike | MXArray | None = None,
    dtype: ResultType = None,
    *,
    alpha: complex = 1,
    c: ArrayLike | None = None,
    beta: complex | None = None,
    a_scale: Scale | None = None,
    b_scale: Scale | None = None,
    gate: Gate | None = None,
    pairs: Pairs = "halves",
    groups: ArrayLike | None = None,
    precision: Precision | None = None,
    fast_accumulation: bool = False,
    memory_limit: int | str | None = None,
    sm_count: int | None = None,
    tune: bool = False,
) -> Any:
    """Return epilog(alpha * a_scale * b_scale * (a @ b) + beta * c), as an array of a's kind.

    Args:
        a: An array, `MXArray` or `FP8Array` of shape (..., M, K), or a vector.
        b: The same, of shape (..., K, N). Batch axes broadcast.
        epilog: Stages that run on the sums before they are stored.
        out: An array or `MXArray` to write to. It may be `c`.
        dtype: The result's type. An `mx.DType` makes it an `MXArray`. The default is out's, or
            that of the operands, or bfloat16 if both are FP8 or MX. int8 gives int32, or float32
            once a scale or a stage makes floats.
        alpha: A factor for the product.
        c: An array to add, which broadcasts to the product's shape.
        beta: A factor for `c`, by default 1. With 0, `c` is not read.
        a_scale: A number, or an array with one scale, or with one for each row of `a`.
        b_scale: The same for the columns of `b`.
        gate: An activation, or a function of two vectors. The columns pair up, and the epilog sees
            gate(first) * second, or gate(first, second).
        pairs: Whether a gate pairs the two halves of the columns, or even columns with odd ones.
        groups: E integers, for a of shape (M, K) and b of shape (E, K, N). The rows from
            `groups[e - 1]` up to `groups[e]` are multiplied by `b[e]`, and later ones are not
            written. A `c` or a scale with three axes has a matrix for each group.
        precision: "tf32" lets float32 be rounded to TF32's 10 bits, for several times the speed.
        fast_accumulation: On Hopper, keep FP8 sums in the tensor cores' 14 or so bits.
        memory_limit: The most workspace to take, in bytes or as a size such as "64 MiB".
        sm_count: The most multiprocessors that the Hopper kernel may fill.
        tune: Time every kernel now, and use the fastest for this call and later ones like it.

    Returns:
        `out`, or a new array or `MXArray`.

    Raises:
        ValueError: The shapes do not fit, an option is out of range, or `out` overlaps `a` or `b`.
            Nothing has been written.
        TypeError: An operand is no array of floats or int8, or the two have different wide types.

    Example:
        >>> x, w = np.ones((8, 64), np.float16), np.ones((64, 32), np.float16)
        >>> y = dk.matmul(x, w, dk.bias(np.ones(32, np.float16)) | dk.gelu)
    """
    is_unscaled = a_scale is None and b_scale is None and type(alpha) is int and alpha == 1
    is_plain = is_unscaled and c is None and beta is None
    scaling = None if is_plain else checked_scaling(a, alpha, a_scale, b_scale, c, beta)
    settings = _DEFAULT_SETTINGS
    if pairs != "halves":
        checks.require_choice("pairs", pairs, get_args(Pairs))
    if (
        fast_accumulation
        or memory_limit is not None
        or sm_count is not None
        or precision is not None
    ):
        settings = checked_settings(fast_accumulation, memory_limit, sm_count, precision)
    opening = None if gate is None else gate_of(gate)
    if groups is not None:
        check_ends_on_the_host(groups, a)
    product = Product(a, b, optional_epilog(epilog), out, scaling, opening, groups)
    return multiply(product, (dtype, pairs, settings), tune)
