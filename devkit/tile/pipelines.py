"""A ring of stages between a producing thread and consuming warps.

Both count their steps from 0, and step n uses stage n % stages.
"""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.signatures import called_as
from typing_ext.core.types import constant
from typing_ext.memory.shared_memory import shared_address
from typing_ext.tensor_cores import signatures
from typing_ext.tensor_cores.hints import Integer, Pipeline, SharedAddress

from .barriers import (
    BARRIER_BYTES,
    arrive_in_block,
    barrier_arrive,
    barrier_expect,
    barrier_wait,
    initialise,
    publish,
)
from .blocks import sync_cluster

STAGE_BYTES = 2 * BARRIER_BYTES  # one says that it is full, and one that it is free


@called_as(signatures.pipeline)
@specialised
def pipeline(
    offset: types.Type,
    stages: types.Type,
    warps: types.Type,
    cluster: types.Type = 1,
    helpers: types.Type = 0,
) -> DeviceFunction:
    """Set up a ring of stages between one producing thread and some consuming warps.

    All the block's threads call it, and it ends with a barrier.

    Args:
        offset: Where the ring lies in the dynamic shared memory. It takes 16 bytes for each stage.
        stages: The number of stages.
        warps: The number of consuming warps in each block.
        cluster: The constant number of blocks that share each load. A stage is free once it is free
            in all of them.
        helpers: The number of warps that also write to each stage, between `assist` and
            `barrier_arrive`.

    Returns:
        The ring, for `acquire`, `drain`, `receive` and `release`.

    Raises:
        KernelTypeError: If `cluster` is not constant.

    Example:
        >>> ring = tile.pipeline(3 * tiles.nbytes, 3, 4)
    """
    blocks = constant("cluster", cluster)
    is_clustered = blocks > 1

    def set_up(offset: int, stages: int, warps: int, helpers: int) -> Pipeline:
        if cuda.threadIdx.x | cuda.threadIdx.y | cuda.threadIdx.z == 0:
            for stage in range(stages):
                full = shared_address(offset + stage * STAGE_BYTES)
                initialise(full, 1 + helpers)
                initialise(full + BARRIER_BYTES, warps * blocks)
            publish()
        if is_clustered:
            sync_cluster()
            return shared_address(offset), np.uint32(stages), np.uint32(blocks)
        cuda.syncthreads()
        return shared_address(offset), np.uint32(stages)

    return set_up


@inlined
def _locate(pipeline: Pipeline, step: int) -> tuple[Integer, SharedAddress, Integer]:
    """Return a step's stage, that stage's first barrier, and the lap of the ring."""
    lap = np.uint32(np.uint32(step) // pipeline[1])
    stage = np.int32(step - lap * pipeline[1])
    return stage, np.uint32(pipeline[0] + stage * STAGE_BYTES), lap


@inlined
def acquire(pipeline: Pipeline, step: int, size: int) -> tuple[Integer, SharedAddress]:
    """Wait, in the producing thread, until a step's stage is free.

    Args:
        pipeline: The ring that `pipeline` returned.
        step: The step, counted from 0.
        size: The bytes that `tma_load` will bring into the stage.

    Returns:
        The stage's number, and the barrier to give to `tma_load`.

    Example:
        >>> stage, arrived = tile.acquire(ring, step, tiles.nbytes)
        >>> tile.tma_load(tiles[stage], map, (8 * step, 0), arrived)
    """
    stage, full = assist(pipeline, step)
    barrier_expect(full, size)
    return stage, full


@inlined
def assist(pipeline: Pipeline, step: int) -> tuple[Integer, SharedAddress]:
    """Wait, in a helping warp, until a step's stage is free.

    Args:
        pipeline: The ring that `pipeline` returned.
        step: The step, counted from 0.

    Returns:
        The stage's number, and the barrier at which one lane arrives once the warp has written.

    Example:
        >>> stage, written = tile.assist(ring, step)
    """
    stage, full, lap = _locate(pipeline, step)
    barrier_wait(full + BARRIER_BYTES, lap + 1)
    return stage, full


@inlined
def drain(pipeline: Pipeline, steps: int) -> None:
    """Wait, in the producing thread, until every step has been released.

    In a cluster, the producer must call it before it ends.

    Args:
        pipeline: The ring that `pipeline` returned.
        steps: The number of steps that were acquired.

    Example:
        >>> tile.drain(ring, steps)
    """
    for step in range(steps, steps + np.int64(pipeline[1])):
        _, full, lap = _locate(pipeline, step)
        barrier_wait(full + BARRIER_BYTES, lap + 1)


@inlined
def receive(pipeline: Pipeline, step: int) -> Integer:
    """Wait, in a consuming warp, until a step's stage is full.

    Args:
        pipeline: The ring that `pipeline` returned.
        step: The step, counted from 0.

    Returns:
        The stage's number.

    Example:
        >>> t = tiles[tile.receive(ring, step)]
    """
    stage, full, lap = _locate(pipeline, step)
    barrier_wait(full, lap)
    return stage


@called_as(signatures.release)
@specialised
def release(pipeline: types.Type, step: types.Type) -> DeviceFunction:
    """Hand a step's stage back once the warp has read it. The whole warp calls it.

    Args:
        pipeline: The ring that `pipeline` returned.
        step: The step, counted from 0.

    Example:
        >>> tile.release(ring, step)
    """
    is_clustered = len(pipeline) > 2

    def arrive(pipeline: Pipeline, step: int) -> None:
        free = _locate(pipeline, step)[1] + BARRIER_BYTES
        cuda.syncwarp()
        if is_clustered:
            if cuda.laneid < pipeline[-1]:
                arrive_in_block(free, cuda.laneid)
        elif cuda.laneid == 0:
            barrier_arrive(free)

    return arrive
