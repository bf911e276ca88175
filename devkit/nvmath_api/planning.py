"""The pure plan of a product: its results, the passes before it, and its kernel."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from typing_ext.core.formats import (
    BFLOAT16,
    COMPLEX,
    E4M3,
    FLOAT32,
    FLOAT64,
    Format,
    format_of_dtype,
)
from typing_ext.core.hints import Position, Vector

from ..epilogs import stages
from ..epilogs.chain import Epilog, epilog, identity
from ..epilogs.fusion import declare_epilog
from ..epilogs.passes import add_epilog_pass
from ..gemm.configs import Config
from ..gemm.job import Job
from ..gemm.planning import Product, checked_job
from ..gemm.scaling import Scaling
from ..mx.argument import Blocks
from ..mx.array import MXArray
from ..mx.formats import DType, FormatName
from ..mx.layout import covered
from ..mx.target import mx_output
from ..runtime.arrays import Array
from ..runtime.arrays.array import Shape
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan, plan_beside
from ..runtime.operations.tiling import matrices_of
from . import tuned
from .epilogs import CHAINS, Parts
from .kernels import Choice, add_chosen, suitable_configs
from .layouts import add_result, is_column_major, repeated, transposed
from .operands import Operands
from .problem import Problem, Recipe

# The block scales that products have returned, by identity. They lie along their result's
# contiguous axis, which need not be K when that result becomes an operand.
returned_scales: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Circumstances(NamedTuple):
    """What a plan depends on that can change between two executions of one `Matmul`."""

    forces_float32: bool
    follows_tuning: bool
    has_returned_scales: tuple[bool, bool]


class Outcome(NamedTuple):
    """The value of a call. `result` is None if it went into c."""

    result: Any
    outputs: dict[str, Any]


@dataclass
class ProductPlan(LaunchPlan):
    """A plan that also tells which kernel it uses, and which others it could."""

    choice: Choice = field(default_factory=Choice)
    suitable: list[Config] = field(default_factory=list)
    tuning_key: str = ""


@epilog
def _conjugated(v: Vector, at: Position) -> Vector:
    return v.conjugate()


@epilog
def _incremented(v: Vector, at: Position) -> Vector:
    return v + 1


def _workspace(plan: LaunchPlan, shape: Shape, format: Format) -> Array:
    """Add an array that has an address even if it is empty."""
    return replace(plan.workspace(tuple(max(n, 1) for n in shape), format), shape=shape)


def _converted(plan: LaunchPlan, name: str, array: Array, chain: Epilog, format: Format) -> Array:
    """Add a pass that writes chain(array) into workspace, and return that."""
    plan.declare(name, array)
    declare_epilog(plan, chain, format_of_dtype(array.dtype), 2, array.shape)
    copy = _workspace(plan, array.shape, format)
    if array.size:
        add_epilog_pass(plan, array, chain, copy)
    return copy


def _mx_name(format: Format) -> FormatName:
    return "e4m3" if format is E4M3 else "e5m2"


class Factor(NamedTuple):
    """A matrix as it is multiplied, and its scale. `block_axis` is None unless that is MX."""

    matrix: Array
    format: Format
    scale: Any
    block_axis: int | None

    def operand(self, is_transposed: bool) -> Array | MXArray:
        matrix = transposed(self.matrix) if is_transposed else self.matrix
        if self.block_axis is None:
            return matrix
        axis = -3 - self.block_axis if is_transposed else self.block_axis
        name = _mx_name(self.format)
        return MXArray._of_checked(matrix, self.scale, name, "tiled", axis, matrix.shape[axis])

    @property
    def scale_array(self) -> Array | None:
        """The scale, unless it is MX or a number. A number is part of alpha."""
        return self.scale if self.block_axis is None and isinstance(self.scale, Array) else None


def _factor(plan: LaunchPlan, problem: Problem, name: str, has_returned_scales: bool) -> Factor:
    array, scale = getattr(problem.operands, name), getattr(problem.operands, f"{name}_scale")
    format = wanted = problem.formats[name]
    if problem.recipe.computes_in_float64 and format.bits > 8:
        wanted = COMPLEX[FLOAT64] if format.part else FLOAT64
    if len(array.shape) == 1:
        array = array.with_axes_added([-2 if name == "a" else -1])
    is_conjugated = problem.recipe.conjugates[name == "b"] and format.part
    if is_conjugated or wanted is not format:
        array = _converted(plan, name, array, _conjugated if is_conjugated else identity, wanted)
    if not problem.has_blocks:
        return Factor(array, wanted, scale, None)
    is_down = abs(array.strides[-2]) < abs(array.strides[-1])
    is_down = is_down if has_returned_scales else name == "b"
    return Factor(array, wanted, scale, -2 if is_down else -1)


def _destination(plan: LaunchPlan, problem: Problem, by_columns: bool) -> Array | Blocks:
    """Return where the result goes, with its contiguous axis last."""
    operands, format, matrix = problem.operands, problem.formats["d"], problem.shape[-2:]
    if problem.has_blocks and format.bits == 8:
        if problem.recipe.is_inplace:
            raise ValueError("inplace cannot write an MXFP8 result, since c has no block scales")
        dtype = DType(_mx_name(format), layout="tiled")
        blocks = mx_output(plan, None, problem.shape, dtype, -2 if by_columns else -1)
        if covered(blocks.shape, "tiled", blocks.scheme) != matrices_of(blocks.shape):
            plan.zero(blocks.scales)  # No kernel writes the padding of the tiles.
        return blocks
    if problem.recipe.is_inplace:  # It must be declared as the very view that is added.
        c = transposed(operands.c) if by_columns else operands.c
        return plan.output(c, c.shape, None, format)
    dropped = tuple(n for n, x in ((-2, operands.a), (-1, operands.b)) if len(x.shape) == 1)
    out = add_result(plan, problem, matrix, format, by_columns, dropped)
    return transposed(out) if by_columns else out


def _job(plan: LaunchPlan, product: Product, out: Array | Blocks, recipe: Recipe) -> Job:
    """Check a product as `dk.matmul` does, and make it a part of this plan that writes `out`."""
    job = checked_job(plan.target, product, None, "halves", recipe.settings)
    plan.declared += job.plan.declared
    return replace(job, plan=plan, out=out)


def _sums_over_k(plan: LaunchPlan, problem: Problem, parts: Parts, factor: Factor) -> Job:
    """Return the product of a row of ones by b, or by the transpose of a."""
    is_a = problem.recipe.epilog.name == "BGRADA"
    matrix, format = factor.operand(is_a), factor.format
    ones = _workspace(plan, (1, matrix.shape[-2]), BFLOAT16 if problem.is_narrow("a") else format)
    if ones.size:
        plan.zero(ones)
        add_epilog_pass(plan, ones, _incremented, ones)
    number = None if isinstance(factor.scale, Array) else factor.scale
    scaling = Scaling(b_scale=factor.scale_array, factor=number)
    product = Product(repeated(ones, problem.shape[:-2]), matrix, identity, scaling=scaling)
    return _job(plan, product, parts.gradient(matrix.shape[-1]), problem.recipe)


def _outcome(
    is_inplace: bool, outputs: dict[str, int], as_mx: Callable[..., object] | None, *results: object
) -> Outcome:
    named = {name: results[number] for name, number in outputs.items()}
    if as_mx:
        as_mx(*results[:2])  # This notes the format of uint8 codes.
        named["d_out_scale"] = returned_scales[id(results[1])] = results[1]
    return Outcome(None if is_inplace else results[0], named)


def _addend(plan: LaunchPlan, problem: Problem, by_columns: bool) -> Array | None:
    c, scale = problem.operands.c, problem.operands.c_scale
    if isinstance(scale, Array):
        c = _converted(plan, "c", c, stages.scale(scale), FLOAT32)
    return transposed(c) if c is not None and by_columns else c


def plan_product(
    target: Target, operands: Operands, recipe: Recipe, wanted: Choice, now: Circumstances
) -> ProductPlan:
    """Plan a product of folded operands. A column-major result is the product b^T a^T."""
    specs = {n: x for n, x in operands.present().items() if isinstance(x, Array)}
    # nvmath-python takes tensors that require grad, and records nothing.
    operands = operands._replace(**{n: replace(x, tracks_gradient=False) for n, x in specs.items()})
    problem = Problem(operands, recipe)
    problem.check()
    like = plan_beside(target, "a", operands.a).declared
    plan = ProductPlan(target, allocator=recipe.settings.allocator, declared=like)
    by_columns = is_column_major(problem)
    out, parts = _destination(plan, problem, by_columns), Parts(plan, problem)
    a, b = (_factor(plan, problem, *x) for x in zip("ab", now.has_returned_scales, strict=True))

    chain = CHAINS[recipe.epilog.name](parts)
    chain |= parts.amax("result_amax") if recipe.has_amax else identity
    chain |= identity if operands.d_scale is None else stages.scale(operands.d_scale)
    left, right = (b, a) if by_columns else (a, b)
    c = _addend(plan, problem, by_columns)
    scaling = Scaling(left.scale_array, right.scale_array, operands.alpha, c, operands.beta)
    product = Product(left.operand(by_columns), right.operand(by_columns), chain, None, scaling)
    job = _job(plan, product, out, recipe)
    if all(problem.shape):
        plan.suitable = suitable_configs(job)
        plan.tuning_key = tuned.key_of(target, operands, recipe)
        if wanted == Choice() and now.follows_tuning:
            wanted = tuned.recall(plan.tuning_key)
        plan.choice = add_chosen(job, wanted, now.forces_float32)
    if recipe.epilog.name in ("BGRADA", "BGRADB"):
        job = _sums_over_k(plan, problem, parts, a if recipe.epilog.name == "BGRADA" else b)
        if all(job.out.shape):
            add_chosen(job, Choice(), now.forces_float32)
    parts.finish()

    # Only the caller's arrays can overlap.
    plan.declared = [d for d in plan.declared if d.array.owner.role == "argument"]
    plan.finish = functools.partial(_outcome, recipe.is_inplace, parts.outputs, plan.finish)
    return plan
