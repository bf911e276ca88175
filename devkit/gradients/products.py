"""The rule of `matmul`.

Its one extra is z: the value that goes into the gate, or else into the first stage whose slope
depends on it. The backward pass takes the gradient to z, then through the scales and `c`, and last
makes a product for each factor.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from typing_ext.codegen.define import Plan, Value, plan_call
from typing_ext.codegen.registers import Registers
from typing_ext.compat import types
from typing_ext.core.hints import DeviceArray, Position, Vector
from typing_ext.language.epilog import Stage
from typing_ext.memory.access import load
from typing_ext.memory.operands import Slot

from ..epilogs import stages
from ..epilogs.apply import apply, richer
from ..epilogs.chain import Epilog, Step, builtin, identity, optional_epilog
from ..gemm.gating import gate_of
from ..gemm.job import Settings
from ..gemm.matmul import checked_scaling, checked_settings, matmul
from ..gemm.operands import Factor, product_format
from ..gemm.scaling import Scaling
from ..mx.per_tensor import FP8Array
from .experts import Groups
from .rule import (
    Extras,
    Gradients,
    Outline,
    Rule,
    Shape,
    Wants,
    computed,
    dtype_of,
    format_of,
    is_last_backward,
    widened,
)
from .stages import Backward, needed_by, split
from .trees import Arguments, changed


@builtin
def _second_side(v: Vector, at: Position, second: DeviceArray) -> Vector:
    return v * load(second, at)


@functools.cache
def _with_second(gate: Stage) -> Step:
    """Return a gate of two vectors as a stage, whose operand is the second."""

    def rule(v: types.Type, at: types.Type, second: types.Type) -> Plan:
        read = plan_call(load, second, at)
        call = gate.rule(v, read.result)

        def emit(v: Value, at: Value, second: Value) -> Registers:
            return call.emit(v, v.beside(read.result, read.emit(second, at)))

        return Plan(call.result, emit)

    return Step.of(Stage(gate.name, rule, (Slot(gate.name, "second"),)))


def _gated(gate: Epilog, second: torch.Tensor) -> Epilog:
    """Return the stages that take a gate's first side to its result."""
    first = next((step.choose(*own) for step, own in gate._bound_steps()), None)
    return (
        Epilog((_with_second(first),), second)
        if first and first.takes_two
        else gate | Epilog((_second_side._step,), second)
    )


def _sides(z: torch.Tensor, pairs: str) -> Sequence[torch.Tensor]:
    return z.tensor_split(2, -1) if pairs == "halves" else (z[..., ::2], z[..., 1::2])


def _shape_of(x: Factor) -> Shape:
    return x.data.shape if isinstance(x, FP8Array) else x.shape  # type: ignore[union-attr]


def natural_dtype(a: Factor, b: Factor) -> torch.dtype:
    formats = (format_of(x.dtype) if isinstance(x, torch.Tensor) else None for x in (a, b))
    return dtype_of(product_format(*formats))


def _product_shape(given: Arguments) -> list[int]:
    """Return the shape of a @ b, with an axis for a vector's missing one."""
    a, b = _shape_of(given["a"]), _shape_of(given["b"])
    try:
        batch = torch.broadcast_shapes(a[:-2], b[:-2]) if given["groups"] is None else ()
    except RuntimeError:
        raise ValueError(
            f"the batches of shapes {tuple(a)} and {tuple(b)} do not broadcast"
        ) from None
    return [*batch, (1, *a)[-2], b[-1] if len(b) > 1 else 1]


def _dropped(given: Arguments) -> list[int]:
    """Return the axes that the result lacks because a factor is a vector."""
    return [-1] * (len(_shape_of(given["b"])) == 1) + [-2] * (len(_shape_of(given["a"])) == 1)


def _scaling_of(given: Arguments) -> Scaling:
    return checked_scaling(
        *[given[key] for key in ("a", "alpha", "a_scale", "b_scale", "c", "beta")]
    )


def _settings_of(given: Arguments) -> Settings:
    names = "fast_accumulation", "memory_limit", "sm_count", "precision"
    return checked_settings(*[given[name] for name in names])


def _chains(given: Arguments) -> tuple[Epilog, Epilog]:
    """Return the epilog's stages before z, and those after it."""
    chain = optional_epilog(given["epilog"])
    return split(chain) if given["gate"] is None else (identity, chain)


def _turned(x: Factor) -> Factor:
    """Return the conjugate transpose."""
    if isinstance(x, FP8Array):
        return replace(x, data=x.data.mT)
    return x.mH if isinstance(x, torch.Tensor) else x.mT  # type: ignore[union-attr]


def _shaped(x: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Reshape only where the shape changes, since each of torch's calls costs the host."""
    return x if x.shape == shape else x.reshape(shape)


def _factor_gradient(
    left: Factor, right: Factor, like: torch.Tensor, options: Arguments
) -> torch.Tensor:
    """Return left @ right, summed over the batches that `like` lacks.

    Where it is real and needs no sum, it is laid out as `like` is.
    """
    shapes = _shape_of(left)[:-2], _shape_of(right)[:-2]
    is_summed = any(shapes) and math.prod(np.broadcast_shapes(*shapes)) != like.shape[:-2].numel()
    if is_summed or any(isinstance(x, torch.Tensor) and x.is_complex() for x in (left, right)):
        each = matmul(left, right, dtype=widened(natural_dtype(left, right)), **options)
        return (each if like.is_complex() else each.real).sum_to_size(like.shape).to(like.dtype)
    if like.stride(-2) == 1 and like.stride(-1) > 1:  # `_turned` would conjugate a complex product.
        return _factor_gradient(_turned(right), _turned(left), like.mT, options).mT
    return _shaped(matmul(left, right, dtype=like.dtype, **options), like.shape)


class Matmul(Rule):
    def outlines(self, given: Arguments, records: bool) -> list[Outline]:
        product, natural = _product_shape(given), format_of(natural_dtype(given["a"], given["b"]))
        scales = [x for x in _scaling_of(given) if x is not None]
        kinds = [x.dtype if isinstance(x, torch.Tensor) else torch.tensor(x).dtype for x in scales]
        for format in map(format_of, kinds):
            natural = richer(natural, format.widened)
        natural = richer(
            natural, computed(optional_epilog(given["epilog"]), natural.widened, len(product))
        )
        shape = [*product[:-1], product[-1] if given["gate"] is None else product[-1] // 2]
        kept = [n for axis, n in enumerate(shape, -len(shape)) if axis not in _dropped(given)]
        made = [Outline(kept, given["dtype"] or dtype_of(natural))]
        if records and (given["gate"] is not None or _chains(given)[1]._steps):
            both: list[torch.dtype] = [made[0].dtype, dtype_of(natural)]
            dtypes = [x for x in both if x.is_floating_point]
            made.append(Outline(product, max(dtypes or both[:1], key=lambda x: x.itemsize)))
        return made

    def forward(self, given: Arguments, out: object, extras: Extras) -> None:
        if given["groups"] is not None and given["out"] is None and isinstance(out, torch.Tensor):
            for made in out, *extras:  # Rows past the last group would poison the gradients.
                made.zero_()
        if not extras:
            return matmul(**changed(given, out=out))
        (head, tail), z = _chains(given), extras[0]
        if given["gate"] is None:
            return matmul(**changed(given, out=out, epilog=head | stages.save(z) | tail))
        if z.shape[-1] % 2:
            raise ValueError(f"a gate needs an even number of columns, and b has {z.shape[-1]}")
        # A pass of its own is quicker than writing both z and the result behind the product.
        dropped, (first, second) = _dropped(given), _sides(z, given["pairs"])
        matmul(
            **changed(
                given, out=z.squeeze(dropped) if dropped else z, epilog=None, gate=None, dtype=None
            )
        )
        whole = out.unsqueeze(-2) if dropped else out  # type: ignore[attr-defined]
        return apply(first, _gated(gate_of(given["gate"]), second) | tail, whole)

    def needed(self, given: Arguments, result: torch.Tensor, wants: Wants) -> Iterable[object]:
        a, b, *scales = (wants(given[name]) for name in ("a", "b", "a_scale", "b_scale"))
        names = ["a_scale", "b_scale", "groups", "gate"]
        names += ["a"] * (b or any(scales)) + ["b"] * (a or any(scales))
        tail = _chains(given)[1]
        return [*map(given.get, names), *needed_by(tail)]

    def _to_the_product(
        self, given: Arguments, extras: Extras, g: torch.Tensor, wants: Wants
    ) -> tuple[torch.Tensor, Gradients]:
        """Return the gradient of the scaled product plus `c`, and those of the stages' arrays."""
        (head, tail), dtype = _chains(given), natural_dtype(given["a"], given["b"])
        dtype = g.dtype if g.is_complex() or not dtype.is_floating_point else dtype
        if given["gate"] is None:
            return Backward(g, wants).through(tail, *extras).through(head).run(dtype)
        is_spent = extras[0].dtype is dtype and is_last_backward()
        dz = extras[0] if is_spent else torch.empty_like(extras[0], dtype=dtype)
        (first, second), targets = (_sides(z, given["pairs"]) for z in (extras[0], dz))
        chain = _gated(gate_of(given["gate"]), second) | tail
        return dz, Backward(g, wants, {id(second): targets[1]}).through(chain, first).run(
            targets[0]
        )[1]

    def _through_scaling(
        self, given: Arguments, dz: torch.Tensor, wants: Wants, groups: Groups | None
    ) -> tuple[torch.Tensor, Gradients]:
        """Return the gradient of a @ b times alpha, and those of the scales and of `c`."""
        if given["c"] is given["a_scale"] is given["b_scale"] is None:
            return dz, {}
        scaling, found = _scaling_of(given), {}

        def as_seen(x: torch.Tensor) -> torch.Tensor:
            return groups.by_rows(x) if groups and x.ndim == 3 else x

        def settle(x: torch.Tensor, gradient: torch.Tensor) -> None:
            gradient = gradient if x.is_complex() else gradient.real
            by_group = groups if x.ndim == 3 else None
            found[id(x)] = by_group.summed(gradient, x) if by_group else gradient.to(x.dtype)

        if wants(c := given["c"]):
            shown = dz.squeeze(_dropped(given)) if c.ndim <= dz.ndim - len(_dropped(given)) else dz
            shape = (len(dz), c.shape[-1]) if groups and c.ndim == 3 else c.shape
            total = shown.sum_to_size(shape)
            settle(c, total if scaling.beta == 1 else total * (scaling.beta or 0).conjugate())
        named = (scaling.a_scale, -2), (scaling.b_scale, -1)
        seen = [(x, as_seen(x), axis) for x, axis in named if x is not None]
        if not seen:
            return dz, found
        chain, sums = (
            functools.reduce(Epilog.__or__, (stages.scale(x, axis) for _, x, axis in seen)),
            None,
        )
        wanted = {id(own): x for x, own, _ in seen if wants(x)}
        if wanted:
            sums = dz.new_zeros(dz.shape, dtype=widened(dz.dtype))
            options = {
                "groups": given["groups"],
                "alpha": scaling.factor or int(scaling.factor is None),
            }
            matmul(given["a"], given["b"], out=sums.squeeze(_dropped(given)), **options)
        computed(chain, format_of(dz.dtype), dz.ndim)
        dz, of_scales = Backward(dz, lambda x: id(x) in wanted).through(chain, sums).run(dz.dtype)
        for key, x in wanted.items():
            settle(x, of_scales[key])
        return dz, found

    def backward(
        self, given: Arguments, result: torch.Tensor, extras: Extras, g: torch.Tensor, wants: Wants
    ) -> Gradients:
        for axis in _dropped(given):
            g = g.unsqueeze(axis)
        groups = None if given["groups"] is None else Groups(given["groups"], len(g), g.device)
        dz, found = self._to_the_product(given, extras, groups.masked(g) if groups else g, wants)
        dz, of_scaling = self._through_scaling(given, dz, wants, groups)
        is_unscaled = given["a_scale"] is given["b_scale"] is None
        factor = given["alpha"] if is_unscaled else _scaling_of(given).factor
        options = {name: given[name] for name in ("precision", "sm_count")}
        options["alpha"] = 1 if factor is None else factor.conjugate()
        factors = _factor_gradients if groups is None else functools.partial(_of_experts, groups)
        return found | of_scaling | factors(given, dz, wants, options)


def _values_of(x: Factor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype) if isinstance(x, torch.Tensor) else torch.as_tensor(x.dequantize(dtype))  # type: ignore[union-attr]


def _factor_gradients(
    given: Arguments, dz: torch.Tensor, wants: Wants, options: Arguments
) -> Gradients:
    a, b, dropped, found = given["a"], given["b"], _dropped(given), {}
    left, right = a[None] if -2 in dropped else a, b[:, None] if -1 in dropped else b
    if len(_shape_of(right)) == 2 and isinstance(left, torch.Tensor) and left.ndim > 2:
        left, dz = left.flatten(0, -2), dz.flatten(0, -2)  # The batch is more rows.
    if wants(a):
        found[id(a)] = _shaped(_factor_gradient(dz, _turned(right), left, options), a.shape)
    if wants(b):
        found[id(b)] = _shaped(_factor_gradient(_turned(left), dz, right, options), b.shape)
    return found


def _of_experts(
    groups: Groups, given: Arguments, dz: torch.Tensor, wants: Wants, options: Arguments
) -> Gradients:
    a, b, found = given["a"], given["b"], {}
    if wants(a):
        out = dz.new_zeros(a.shape, dtype=a.dtype)
        found[id(a)] = matmul(dz, _turned(b), out=out, groups=given["groups"], **options)
    if wants(b):
        found[id(b)], left = torch.empty_like(b, device=dz.device), _values_of(a, dz.dtype).conj()
        is_turned, settings = found[id(b)].stride(-2) == 1, _settings_of(given)
        pair, out = ((dz, left), found[id(b)].mT) if is_turned else ((left, dz), found[id(b)])
        groups.products(*pair, out, settings._replace(memory_limit=None))
        if options["alpha"] != 1:
            out *= options["alpha"]
    return found
