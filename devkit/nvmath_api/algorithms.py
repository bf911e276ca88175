"""`Algorithm`: one of devkit's matmul kernels, in nvmath-python's terms."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..gemm.configs import (
    Config,
    DoublesConfig,
    HopperConfig,
    PlainConfig,
    SkinnyConfig,
    SwappedConfig,
    ThinConfig,
    WarpsConfig,
)
from .enums import MatmulInnerShape, MatmulNumericalImplFlags, MatmulReductionScheme
from .errors import NotAnAlgorithm
from .kernels import CONFIGS_BY_NAME, Choice

_RECORD = np.dtype([("config", "U120"), ("split_k", np.int32), ("workspace_size", np.int64)])
_TENSOR_CORES = MatmulNumericalImplFlags.OP_TYPE_TENSOR_HMMA


class Family(NamedTuple):
    """What all the configs of one kernel have in common."""

    algorithm_id: int
    operation: MatmulNumericalImplFlags
    inner_shape: MatmulInnerShape


FAMILIES: dict[type, Family] = {
    type(None): Family(0, MatmulNumericalImplFlags.OP_TYPE_MASK, MatmulInnerShape.UNDEFINED),
    HopperConfig: Family(1, _TENSOR_CORES, MatmulInnerShape.UNDEFINED),
    SkinnyConfig: Family(2, _TENSOR_CORES, MatmulInnerShape.MMA16816),
    WarpsConfig: Family(3, _TENSOR_CORES, MatmulInnerShape.MMA16816),
    PlainConfig: Family(4, MatmulNumericalImplFlags.OP_TYPE_FMA, MatmulInnerShape.UNDEFINED),
    SwappedConfig: Family(5, _TENSOR_CORES, MatmulInnerShape.UNDEFINED),
    DoublesConfig: Family(
        6, MatmulNumericalImplFlags.OP_TYPE_TENSOR_DMMA, MatmulInnerShape.MMA1688
    ),
    ThinConfig: Family(7, MatmulNumericalImplFlags.OP_TYPE_FMA, MatmulInnerShape.UNDEFINED),
}
_OF_CONFIG: dict[str, Callable[[Config], Hashable]] = {
    "tile": lambda config: (config.rows, config.columns),
    "cluster_shape": lambda config: (getattr(config, "cluster", 1), 1, 1),
    "stages": lambda config: getattr(config, "stages", 1),
    "inner_shape": lambda config: FAMILIES[type(config)].inner_shape,
    "cta_swizzling": lambda config: False,
    "custom_option": lambda config: 0,
}


@dataclass(frozen=True)
class AlgorithmCapabilities:
    """What an `Algorithm` can be set to, for the product that it was planned for.

    Attributes:
        tile_ids: The values that `tile` takes.
        stages_ids: The values that `stages` takes.
        cluster_shape_ids: The values that `cluster_shape` takes.
        numerical_impl_flags: The OP_TYPE flag of the kernel's arithmetic.
        splitk_support: 1, since every kernel can split K.
        reduction_scheme_mask: How the parts of K are added.

    The other fields have cuBLASLt's names, and the same value for every kernel.
    """

    tile_ids: tuple[tuple[int, int], ...]
    stages_ids: tuple[int, ...]
    cluster_shape_ids: tuple[tuple[int, int, int], ...]
    numerical_impl_flags: int
    splitk_support: int = 1
    reduction_scheme_mask: int = MatmulReductionScheme.COMPUTE_TYPE
    cta_swizzling_support: int = 0
    custom_option_max: int = 0
    strided_batch_support: int = 1
    out_of_place_result_support: int = 1
    uplo_support: int = 0

    def __str__(self) -> str:
        return "\n".join(f"{field.name}: {getattr(self, field.name)}" for field in fields(self))


def _setting(name: str, meaning: str) -> Any:
    """Return a property that reads the config, and is set by moving to the nearest other one."""
    read = _OF_CONFIG[name]

    def get(self: "Algorithm") -> Hashable:
        return self.algorithm.config and read(self.algorithm.config)

    def set(self: "Algorithm", value: Hashable) -> None:
        if value == get(self):
            return
        config, matches = self.algorithm.config, [c for c in self._siblings if read(c) == value]
        if not (config and matches):
            raise ValueError(
                f"{name}={value!r} is not supported; this algorithm takes {self._values(name)}"
            )
        nearest = max(matches, key=lambda c: sum(f(c) == f(config) for f in _OF_CONFIG.values()))
        self.algorithm = self.algorithm._replace(config=nearest)

    return property(get, set, doc=meaning)


class Algorithm:
    """One of devkit's kernels, with a tile and a split of K. `Matmul.plan` returns these.

    Setting an attribute changes the next execution, and raises ValueError for a value that
    `capabilities` does not list. Pickle an algorithm, or save its `as_numpy()`, to use it in
    another process. `Algorithm()` leaves the choice to devkit's rule at each execution.

    Example:
        best = product.plan()[0]
        best.tile = best.capabilities.tile_ids[-1]
        result = product.execute()
    """

    algorithm = Choice()  # Its `workspace_size` is the number of bytes when it was planned.
    _siblings: tuple[Config, ...] = ()

    @classmethod
    def _of(cls, choice: Choice, suitable: list[Config]) -> "Algorithm":
        made = cls()
        made.algorithm = choice
        made._siblings = tuple(c for c in suitable if type(c) is type(choice.config))
        return made

    def _values(self, name: str) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(map(_OF_CONFIG[name], self._siblings)))

    tile = _setting("tile", "A block's tile, as its extents across and along the contiguous axis.")
    stages = _setting("stages", "The number of steps along K that shared memory holds.")
    cluster_shape = _setting("cluster_shape", "The extents of a cluster of blocks.")
    inner_shape = _setting("inner_shape", "The `MatmulInnerShape` of the kernel's instruction.")
    cta_swizzling = _setting("cta_swizzling", "False, since the order of tiles is fixed.")
    custom_option = _setting("custom_option", "0, since no kernel has one.")

    @property
    def algorithm_id(self) -> int:
        """The number of the kernel, which docs/nvmath.md lists. 0 is any."""
        return FAMILIES[type(self.algorithm.config)].algorithm_id

    @property
    def capabilities(self) -> AlgorithmCapabilities:
        """The values that this algorithm's attributes can take."""
        values = (self._values(name) for name in ("tile", "stages", "cluster_shape"))
        tiles, stages, clusters = values
        operation = FAMILIES[type(self.algorithm.config)].operation
        return AlgorithmCapabilities(tiles, stages, clusters, operation)

    @property
    def split_k(self) -> int:
        """The number of parts of K. A short K or `memory_limit` may allow only fewer."""
        return self.algorithm.split_k or 1

    @split_k.setter
    def split_k(self, parts: int) -> None:
        if operator.index(parts) < 0:
            raise ValueError(f"split_k must not be negative, and is {parts}")
        self.algorithm = self.algorithm._replace(split_k=max(int(parts), 1))

    @property
    def reduction_scheme(self) -> int:
        """COMPUTE_TYPE if K is split, and otherwise NONE. Setting NONE ends the split."""
        schemes = MatmulReductionScheme
        return schemes.COMPUTE_TYPE if self.split_k > 1 else schemes.NONE

    @reduction_scheme.setter
    def reduction_scheme(self, scheme: int) -> None:
        if scheme == MatmulReductionScheme.NONE:
            self.split_k = 1
        elif scheme != MatmulReductionScheme.COMPUTE_TYPE:
            raise ValueError(f"reduction_scheme={scheme!r} is not supported; use COMPUTE_TYPE")

    def as_numpy(self) -> NDArray[np.void]:
        """Return a record array of one element, which `np.save` stores without pickling.

        Example:
            np.save("best.npy", product.algorithms[0].as_numpy())
        """
        config, split_k, workspace_size = self.algorithm
        return np.array([(repr(config), split_k or 0, workspace_size)], _RECORD)

    @classmethod
    def from_numpy(cls, array: NDArray[np.void]) -> "Algorithm":
        """Return the algorithm that `as_numpy` stored.

        Args:
            array: A record array of one element.

        Raises:
            ValueError: The array is not such a record, or names a kernel that devkit lacks.

        Example:
            product.plan(algorithms=[Algorithm.from_numpy(np.load("best.npy"))])
        """
        if np.asarray(array).dtype != _RECORD or np.size(array) != 1:
            raise ValueError("array must be one record from devkit's Algorithm.as_numpy()")
        name, split_k, workspace_size = array.item()
        if (config := CONFIGS_BY_NAME.get(str(name))) is None and name != "None":
            raise ValueError(f"this release of devkit has no kernel {name}")
        choice = Choice(config, max(split_k, 0) or None, workspace_size)
        return cls._of(choice, [config] if config else [])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Algorithm) and self.algorithm[:2] == other.algorithm[:2]

    def __hash__(self) -> int:
        return self.algorithm_id  # No attribute that can be set changes this.

    def __repr__(self) -> str:
        return f"Algorithm({self.algorithm.config}, split_k={self.algorithm.split_k})"


def as_algorithm(value: object) -> Algorithm:
    """Return the algorithm itself. One of cuBLASLt's becomes the choice of devkit's rule."""
    if type(value).__name__ != "Algorithm" and not isinstance(value, Algorithm):
        raise NotAnAlgorithm(f"an algorithm must come from plan(), not be {type(value).__name__}")
    return value if isinstance(value, Algorithm) else Algorithm()
