"""`Matmul`: a product that is specified once, planned, and executed many times."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from ..environment import AUTOTUNE
from ..runtime.arrays import ArrayLike
from ..runtime.device import driver
from ..runtime.device.driver import StreamLike
from . import execution, selection
from .algorithms import FAMILIES, Algorithm, as_algorithm
from .enums import MatmulEpilog
from .errors import InvalidMatmulState
from .kernels import Choice
from .operands import (
    EPILOG_INPUTS,
    EpilogInputs,
    Number,
    Operands,
    Qualifiers,
    gather,
    outline,
    require_replaceable,
)
from .options import (
    Fields,
    MatmulEpilogPreferences,
    MatmulOptions,
    MatmulPlanPreferences,
    MatmulQuantizationScales,
    as_options,
    format_named,
)
from .problem import Problem, Recipe


def _check_stream(stream: StreamLike | None) -> None:
    """Only executions use a stream, since nothing else queues work."""
    if stream is not None:
        driver.stream_handle(stream)


class Matmul:
    """The product epilog(alpha a @ b + beta c). Call `plan`, then `execute` as often as needed.

    It holds the operands themselves, so each execution sees what they hold then. A method that
    raises an error leaves the object as it was.

    Args:
        a: A matrix (M, K), a batch of them or a vector, from NumPy, Numba, CuPy or torch.
        b: A matrix (K, N), a batch of them or a vector, of a's dtype. FP8 types may differ.
        c: An array of two or more axes that broadcasts to (..., M, N).
        alpha: The factor of a @ b. The default is 1.
        beta: The factor of `c`, which `c` requires.
        qualifiers: Three records of `matrix_qualifiers_dtype`, which can conjugate `a` and `b`.
        quantization_scales: A `MatmulQuantizationScales` or a dictionary, which FP8 requires.
        options: A `MatmulOptions`, or a dictionary of its fields.
        stream: Has no effect here, since nothing is copied.

    Raises:
        ValueError: The shapes, dtypes, devices, scales or options do not fit each other.
        TypeError: An argument is of the wrong kind.

    Example:
        with Matmul(a, b) as product:
            product.plan(epilog=MatmulEpilog.RELU)
            result = product.execute()
    """

    def __init__(
        self,
        a: ArrayLike,
        b: ArrayLike,
        /,
        c: ArrayLike | None = None,
        *,
        alpha: Number | None = None,
        beta: Number | None = None,
        qualifiers: Qualifiers | None = None,
        quantization_scales: MatmulQuantizationScales | Fields | None = None,
        options: MatmulOptions | Fields | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        _check_stream(stream)
        self.options = as_options(MatmulOptions, "options", options)
        self.logger = self.options.logger or logging.getLogger("devkit")
        self.algorithms: tuple[Algorithm, ...] = ()
        self._is_freed = False
        self._released: set[str] = set()  # These operands are only descriptions.
        self._recipe = execution.recipe_of(self.options, qualifiers, outline("a", a))
        operands = gather(a, b, c, alpha, beta, quantization_scales)
        if c is not None and beta is None:
            raise ValueError("c needs a beta")
        self._operands, problem = self._checked(operands, self._recipe)
        if self.options.inplace and self.options.result_type is not None:
            self.logger.warning("result_type is ignored, since an in-place result has c's dtype")
        self.logger.info("matmul into %s of shape %s", problem.formats["d"], problem.shape)

    def __enter__(self) -> "Matmul":
        return self

    def __exit__(self, *error: object) -> None:
        self.free()

    def _checked(self, operands: Operands, recipe: Recipe) -> tuple[Operands, Problem]:
        """Check the operands, and return them without those that nvmath-python ignores."""
        problem = Problem(operands.described(), recipe)
        ignored = [] if problem.is_narrow("a") else problem.surplus_scales()
        ignored += ["beta"] * (operands.c is None and operands.beta is not None)
        problem.operands = problem.operands.without(*ignored)
        problem.check()
        for name in ignored:
            reason = "there is no c" if name == "beta" else "only FP8 has scales"
            self.logger.warning("%s is ignored, since %s", name, reason)
        return operands.without(*ignored), problem

    def _require_alive(self) -> None:
        if self._is_freed:
            raise InvalidMatmulState("this Matmul has been freed")

    def _require_ready(self) -> None:
        self._require_alive()
        if not self.algorithms:
            raise InvalidMatmulState("call plan() first")
        if self._released:
            raise InvalidMatmulState("the operands have been released; call reset_operands() first")

    def _placed(self, stream: StreamLike | None) -> contextlib.AbstractContextManager[int]:
        return execution.placed(self._operands, self.options.device_id, stream)

    def _with_epilog(
        self, preferences: MatmulPlanPreferences, epilog: int | None, inputs: EpilogInputs | None
    ) -> tuple[Operands, Recipe]:
        if epilog is None and inputs:
            self.logger.warning("epilog_inputs is ignored, since there is no epilog")
        aux = as_options(MatmulEpilogPreferences, "the epilog's preferences", preferences.epilog)
        recipe = self._recipe._replace(
            epilog=MatmulEpilog.DEFAULT if epilog is None else MatmulEpilog(epilog),
            aux_format=format_named("aux_type", aux.aux_type),
            has_aux_amax=bool(aux.aux_amax),
        )
        given = gather(epilog_inputs=None if epilog is None else inputs).present()
        return self._operands.without(*EPILOG_INPUTS)._replace(**given), recipe

    def _run(
        self, operands: Operands, recipe: Recipe, choice: Choice, stream: StreamLike | None
    ) -> Any:
        self.logger.info("executing with %s", choice.config or "devkit's choice of kernel")
        with self._placed(stream) as handle:
            result, outputs = execution.run(operands, recipe, choice)
            if self.options.blocking is True and outline("a", operands.a).device is not None:
                driver.synchronize(handle)
        result = operands.c if recipe.is_inplace else result
        return (result, outputs) if outputs else result

    def applicable_algorithm_ids(self, limit: int = 8) -> list[int]:
        """Return the `algorithm_id` of each kernel that can do this product.

        Args:
            limit: The most numbers to return.

        Raises:
            InvalidMatmulState: The object has been freed, or its operands released.

        Example:
            has_hopper_kernel = 1 in product.applicable_algorithm_ids()
        """
        self._require_alive()
        if self._released:
            raise InvalidMatmulState("the operands have been released; call reset_operands() first")
        with self._placed(None):
            suitable = execution.plan_of(self._operands, self._recipe, Choice()).suitable
        return sorted({FAMILIES[type(config)].algorithm_id for config in suitable})[:limit]

    def plan(
        self,
        *,
        preferences: MatmulPlanPreferences | Fields | None = None,
        algorithms: Iterable[Algorithm] | None = None,
        epilog: MatmulEpilog | int | None = None,
        epilog_inputs: EpilogInputs | None = None,
        stream: StreamLike | None = None,
    ) -> tuple[Algorithm, ...]:
        """Set the epilog, and find the algorithms. A kernel compiles when it first runs.

        Args:
            preferences: A `MatmulPlanPreferences`, or a dictionary of its fields.
            algorithms: Algorithms from an earlier plan, to use in place of a search.
            epilog: The `MatmulEpilog` that follows the product.
            epilog_inputs: The epilog's arrays, such as "bias", by name.
            stream: Has no effect here.

        Returns:
            The algorithms, the most promising first. The attribute `algorithms` keeps them.

        Raises:
            ValueError: An input of the epilog is missing, is not wanted, or does not fit.
            TypeError: An algorithm is no `Algorithm`.
            InvalidMatmulState: The object has been freed.

        Example:
            product.plan(epilog=MatmulEpilog.BIAS, epilog_inputs={"bias": bias})
        """
        self._require_alive()
        _check_stream(stream)
        preferences = as_options(MatmulPlanPreferences, "preferences", preferences)
        found = tuple(map(as_algorithm, algorithms or ()))
        operands, recipe = self._with_epilog(preferences, epilog, epilog_inputs)
        if self._released:
            self._checked(operands, recipe)
        else:
            with self._placed(None):
                selection.warn_of_unsuitable(operands, recipe, found, self.logger)
                found = found or selection.find_algorithms(
                    operands, recipe, preferences, self.logger
                )
        self._operands, self._recipe, self.algorithms = operands, recipe, found or (Algorithm(),)
        self._released -= set(EPILOG_INPUTS)
        self.logger.info("planned the epilog %s with %s", recipe.epilog.name, self.algorithms)
        return self.algorithms

    def autotune(
        self,
        iterations: int = 10,
        prune: int | None = None,
        release_workspace: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """Compile and time the planned algorithms, and sort `algorithms` by their times.

        The fastest also becomes the first choice for similar products. An in-place `c` is left as
        it is.

        Args:
            iterations: How often to time each algorithm.
            prune: How many algorithms to keep. The default is all of them.
            release_workspace: Has no effect, since workspace never outlasts a call.
            stream: The stream to work on. The default is that of the operands.

        Raises:
            InvalidMatmulState: There is no plan, or there are no operands.

        Example:
            product.plan()
            product.autotune(iterations=5, prune=2)
        """
        self._require_ready()
        ranked = self.algorithms
        if len(ranked) > 1 and AUTOTUNE.read():
            with self._placed(stream) as handle:
                ranked = selection.fastest_first(
                    self._operands, self._recipe, ranked, iterations, handle, self.logger
                )
        self.algorithms = ranked if prune is None else ranked[: max(prune, 1)]

    def execute(
        self,
        *,
        algorithm: Algorithm | None = None,
        release_workspace: bool = False,
        stream: StreamLike | None = None,
    ) -> Any:
        """Compute the product of the operands as they are now.

        Args:
            algorithm: One of `algorithms`. The default is the first.
            release_workspace: Has no effect, since workspace never outlasts a call.
            stream: The stream to work on. The default is that of the operands.

        Returns:
            A new array of a's kind, or `c` with the option `inplace`. If there are auxiliary
            outputs, it returns a pair of that and a dictionary of them.

        Raises:
            InvalidMatmulState: There is no plan, or there are no operands.
            ValueError: The algorithm is not in the plan, or an in-place `c` overlaps an operand.

        Example:
            product.plan(epilog=MatmulEpilog.RELU_AUX)
            result, outputs = product.execute()
        """
        self._require_ready()
        chosen = self.algorithms[0] if algorithm is None else as_algorithm(algorithm)
        if algorithm is not None and chosen not in (*self.algorithms, Algorithm()):
            raise ValueError(f"{chosen} is not one of this plan's algorithms")
        return self._run(self._operands, self._recipe, chosen.algorithm, stream)

    def reset_operands(
        self,
        a: ArrayLike | None = None,
        b: ArrayLike | None = None,
        c: ArrayLike | None = None,
        *,
        alpha: Number | None = None,
        beta: Number | None = None,
        quantization_scales: MatmulQuantizationScales | Fields | None = None,
        epilog_inputs: EpilogInputs | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        """Replace the operands that are given, and keep the others and the plan.

        Args:
            a: An array with the shape, dtype and device of the old `a`.
            b: The same for `b`.
            c: The same for `c`.
            alpha: The new factor of a @ b.
            beta: The new factor of `c`.
            quantization_scales: The scales to replace.
            epilog_inputs: The epilog's inputs to replace.
            stream: Has no effect here, since nothing is copied.

        Raises:
            ValueError: An operand does not fit, or one that was released is still missing.
            InvalidMatmulState: The object has been freed.

        Example:
            product.reset_operands(a=next_batch, alpha=0.5)
        """
        self._require_alive()
        _check_stream(stream)
        new = gather(a, b, c, alpha, beta, quantization_scales, epilog_inputs)
        if missing := sorted(self._released - new.present().keys()):
            raise ValueError(f"after release_operands(), {', '.join(missing)} must be given too")
        require_replaceable(self._operands.described(), new.described())
        self._operands, _ = self._checked(self._operands._replace(**new.present()), self._recipe)
        self._released = set()
        self.logger.info("reset %s", list(new.present()))

    def reset_operands_unchecked(
        self,
        a: ArrayLike | None = None,
        b: ArrayLike | None = None,
        c: ArrayLike | None = None,
        *,
        alpha: Number | None = None,
        beta: Number | None = None,
        quantization_scales: MatmulQuantizationScales | Fields | None = None,
        epilog_inputs: EpilogInputs | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        """Replace operands as `reset_operands` does, with the same arguments, but sooner.

        It does not look at the arrays. `execute` still refuses those that do not fit each other.

        Raises:
            InvalidMatmulState: The object has been freed.

        Example:
            product.reset_operands_unchecked(a=next_batch)
        """
        self._require_alive()
        new = gather(a, b, c, alpha, beta, quantization_scales, epilog_inputs).present()
        held = self._operands._asdict()
        kept = {name: x for name, x in new.items() if name == "alpha" or held[name] is not None}
        self._operands = self._operands._replace(**kept)
        self._released -= kept.keys()

    def release_operands(self) -> None:
        """Let go of every array, so that its memory can be freed, and keep the plan.

        Before the next execution, `reset_operands` must give each of those arrays again.

        Raises:
            InvalidMatmulState: The object has been freed.

        Example:
            product.release_operands()
            product.reset_operands(a=next_a, b=next_b)
        """
        self._require_alive()
        self._operands = self._operands.described()
        given = self._operands.present().items()
        self._released = {name for name, x in given if not isinstance(x, (float, complex))}
        self.logger.info("released the operands")

    def free(self) -> None:
        """Let go of the operands for good, as leaving a `with` block does. It may be repeated."""
        self._operands, self._is_freed = Operands(), True
