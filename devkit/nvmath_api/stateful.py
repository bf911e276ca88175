"""`Matmul` and `matmul`."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..runtime import arrays
from . import execution
from .enums import MatmulEpilog
from .execution import Problem
from .options import (
    MatmulOptions,
    MatmulPlanPreferences,
    MatmulQuantizationScales,
    as_options,
    matrix_qualifiers_dtype,
)


class InvalidMatmulState(RuntimeError):
    """A `Matmul` was used before it was planned, or after it was freed."""

    __module__ = "devkit.nvmath_api"


@dataclass(frozen=True)
class Algorithm:
    """There is one: devkit's own choice of kernel."""

    algorithm_id: int = 0


def _resolved(tensor: Any) -> Any:
    """torch conjugates lazily."""
    return tensor.resolve_conj() if hasattr(tensor, "resolve_conj") else tensor


def _conjugates(qualifiers: Any) -> tuple[bool, bool]:
    if qualifiers is None:
        return False, False
    if not isinstance(qualifiers, np.ndarray) or (qualifiers.dtype, qualifiers.shape) != (
        matrix_qualifiers_dtype,
        (3,),
    ):
        raise ValueError("qualifiers must be an array of three matrix_qualifiers_dtype")
    a, b, c = map(bool, qualifiers["is_conjugate"])
    if c:
        raise ValueError("qualifiers cannot conjugate c")
    return a, b


class Matmul:
    """epilog(alpha a @ b + beta c). Call `plan`, then `execute` as often as needed."""

    def __init__(
        self,
        a: Any,
        b: Any,
        /,
        c: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        qualifiers: Any = None,
        quantization_scales: Any = None,
        options: Any = None,
        stream: Any = None,
    ) -> None:
        self.options = as_options(MatmulOptions, "options", options)
        scales = as_options(MatmulQuantizationScales, "quantization_scales", quantization_scales)
        problem = Problem(
            _resolved(a),
            _resolved(b),
            _resolved(c),
            alpha,
            beta,
            scales,
            _conjugates(qualifiers),
            self.options,
            MatmulPlanPreferences(),
            MatmulEpilog.DEFAULT,
            {},
        )
        problem.check()
        self._problem: Problem | None = problem
        self.logger = self.options.logger or logging.getLogger("devkit")
        self.algorithms: tuple[Algorithm, ...] = ()
        self.logger.info("matmul into %s of shape %s", problem.format, problem.shape)

    def __enter__(self) -> "Matmul":
        return self

    def __exit__(self, *error: Any) -> None:
        self.free()

    def _current(self, needs_plan: bool) -> Problem:
        if self._problem is None:
            raise InvalidMatmulState("this Matmul has been freed")
        if needs_plan and not self.algorithms:
            raise InvalidMatmulState("call plan() first")
        return self._problem

    def _update(self, **changes: Any) -> None:
        """A refusal changes nothing."""
        problem = replace(self._current(needs_plan=False), **changes)
        problem.check()
        self._problem = problem

    def plan(
        self,
        *,
        preferences: Any = None,
        algorithms: Any = None,
        epilog: Any = None,
        epilog_inputs: Any = None,
        stream: Any = None,
    ) -> tuple[Algorithm, ...]:
        """Set the epilog. The kernel compiles at the first `execute`."""
        self._update(
            preferences=as_options(MatmulPlanPreferences, "preferences", preferences),
            epilog=MatmulEpilog(MatmulEpilog.DEFAULT if epilog is None else epilog),
            inputs=dict(epilog_inputs or {}),
        )
        self.algorithms = (Algorithm(),)
        self.logger.info("planned with the epilog %s", self._current(True).epilog.name)
        return self.algorithms

    def autotune(
        self,
        iterations: int = 10,
        prune: Any = None,
        release_workspace: bool = False,
        stream: Any = None,
    ) -> None:
        """Time every kernel. The fastest serves this product, and ones like it, from then on."""
        problem = self._current(needs_plan=True)
        if problem.options.inplace:  # c must stay as it is.
            problem = replace(
                problem, options=replace(problem.options, inplace=False, result_type=None)
            )
        with execution.placed(problem, stream):
            execution.run(problem, tune=True)

    def execute(
        self, *, algorithm: Any = None, release_workspace: bool = False, stream: Any = None
    ) -> Any:
        """The result, or with auxiliary outputs the result and a dictionary of them."""
        problem = self._current(needs_plan=True)
        self.logger.info("executing")
        with execution.placed(problem, stream):
            return execution.run(problem)

    def reset_operands(
        self,
        a: Any = None,
        b: Any = None,
        c: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        quantization_scales: Any = None,
        epilog_inputs: Any = None,
        stream: Any = None,
    ) -> None:
        """Replace those that are given. Arrays keep their shapes and dtypes."""
        problem = self._current(needs_plan=False)
        operands = {
            name: _resolved(x) for name, x in zip("abc", (a, b, c), strict=True) if x is not None
        }
        for name, value in operands.items():
            if getattr(problem, name) is None:
                raise ValueError(f"this Matmul was made with no {name}")
            new, old = arrays.require(name, value), arrays.require(name, getattr(problem, name))
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                was = f"{old.dtype} of shape {old.shape} on {old.place}"
                raise ValueError(
                    f"{name} must stay {was}, not {new.dtype} of shape {new.shape} on {new.place}"
                )
        scales = vars(
            as_options(MatmulQuantizationScales, "quantization_scales", quantization_scales)
        )
        self._update(
            **operands,
            **{name: x for name, x in {"alpha": alpha, "beta": beta}.items() if x is not None},
            scales=replace(problem.scales, **{n: x for n, x in scales.items() if x is not None}),
            inputs=problem.inputs | dict(epilog_inputs or {}),
        )

    reset_operands_unchecked = reset_operands

    def free(self) -> None:
        """Let go of the operands."""
        self._problem = None


def matmul(
    a: Any,
    b: Any,
    /,
    c: Any = None,
    *,
    alpha: Any = None,
    beta: Any = None,
    epilog: Any = None,
    epilog_inputs: Any = None,
    qualifiers: Any = None,
    quantization_scales: Any = None,
    options: Any = None,
    preferences: Any = None,
    algorithm: Any = None,
    stream: Any = None,
) -> Any:
    """epilog(alpha a @ b + beta c), once. With auxiliary outputs it returns them too, by name."""
    scales = {"qualifiers": qualifiers, "quantization_scales": quantization_scales}
    with Matmul(a, b, c, alpha=alpha, beta=beta, options=options, **scales) as product:
        product.plan(preferences=preferences, epilog=epilog, epilog_inputs=epilog_inputs)
        return product.execute(stream=stream)
