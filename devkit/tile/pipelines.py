"""A ring of stages between a producing thread and consuming warps.

Both count their steps from 0, and step n uses stage n % stages.
"""

from typing import Any

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined, specialised
from typing_ext.core.types import constant
from typing_ext.memory.shared_memory import shared_address

from .barriers import (
    BARRIER_BYTES,
    arrive_in_block,
    barrier,
    barrier_arrive,
    barrier_expect,
    barrier_wait,
)
from .blocks import sync_cluster

STAGE_BYTES = 2 * BARRIER_BYTES  # one says that it is full, and one that it is free


@specialised
def pipeline(offset: Any, stages: Any, warps: Any, cluster: Any = 1) -> Any:
    """One that takes 16 bytes a stage at `offset`, for `warps` consuming warps a block.

    All the block's threads call it. In a `cluster`, a stage is free when it is in every block.
    """
    blocks = constant("cluster", cluster)
    is_clustered = blocks > 1

    def set_up(offset: int, stages: int, warps: int) -> Any:
        for stage in range(stages):
            barrier(offset + stage * STAGE_BYTES, 1)
            barrier(offset + stage * STAGE_BYTES + BARRIER_BYTES, warps * blocks)
        if is_clustered:
            sync_cluster()
            return shared_address(offset), np.uint32(stages), np.uint32(blocks)
        cuda.syncthreads()
        return shared_address(offset), np.uint32(stages)

    return set_up


@inlined
def _locate(pipeline: Any, step: int) -> Any:
    """The stage, its first barrier, and the lap."""
    lap = np.uint32(np.uint32(step) // pipeline[1])
    stage = np.int32(step - lap * pipeline[1])
    return stage, np.uint32(pipeline[0] + stage * STAGE_BYTES), lap


@inlined
def acquire(pipeline: Any, step: int, size: int) -> Any:
    """Wait for the step's stage to be free. Returns it, and the barrier for its `size` bytes."""
    stage, full, lap = _locate(pipeline, step)
    barrier_wait(full + BARRIER_BYTES, lap + 1)
    barrier_expect(full, size)
    return stage, full


@inlined
def drain(pipeline: Any, steps: int) -> None:
    """Wait until all `steps` are released. In a cluster, the producer must before it ends."""
    for step in range(steps, steps + np.int64(pipeline[1])):
        _, full, lap = _locate(pipeline, step)
        barrier_wait(full + BARRIER_BYTES, lap + 1)


@inlined
def receive(pipeline: Any, step: int) -> Any:
    """Wait for the step's stage to be full, and return it."""
    stage, full, lap = _locate(pipeline, step)
    barrier_wait(full, lap)
    return stage


@specialised
def release(pipeline: Any, step: Any) -> Any:
    """Hand the step's stage back, once the warp has read it. The whole warp calls it."""
    is_clustered = len(pipeline) > 2

    def arrive(pipeline: Any, step: int) -> None:
        free = _locate(pipeline, step)[1] + BARRIER_BYTES
        cuda.syncwarp()
        if is_clustered:
            if cuda.laneid < pipeline[-1]:
                arrive_in_block(free, cuda.laneid)
        elif cuda.laneid == 0:
            barrier_arrive(free)

    return arrive
