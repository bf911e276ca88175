"""Building blocks for tensor-core kernels. All but `TensorMap` are device functions."""

from typing_ext.tensor_cores.accumulators import accumulator
from typing_ext.tensor_cores.algebra import full, indices
from typing_ext.tensor_cores.fragments import ELEMENTWISE
from typing_ext.tensor_cores.tiles import shared

from .. import approx
from .barriers import barrier, barrier_arrive, barrier_expect, barrier_wait
from .blocks import cluster, set_registers
from .copies import commit_copies, copy_async, wait_copies
from .fragments import fragment_place, load_a, load_b, store_fragments
from .instructions import mma
from .named_barriers import arrive, sync
from .pipelines import acquire, assist, drain, pipeline, receive, release
from .products import multiply, wgmma, wgmma_wait
from .tensor_map import TensorMap
from .tma import tma_fence, tma_load, tma_store, tma_wait
from .transfers import apply, load, store

ELEMENTWISE.update(getattr(approx, name) for name in approx.__all__)

__all__ = [
    "TensorMap",
    "accumulator",
    "acquire",
    "apply",
    "arrive",
    "assist",
    "barrier",
    "barrier_arrive",
    "barrier_expect",
    "barrier_wait",
    "cluster",
    "commit_copies",
    "copy_async",
    "drain",
    "fragment_place",
    "full",
    "indices",
    "load",
    "load_a",
    "load_b",
    "mma",
    "multiply",
    "pipeline",
    "receive",
    "release",
    "set_registers",
    "shared",
    "store",
    "store_fragments",
    "sync",
    "tma_fence",
    "tma_load",
    "tma_store",
    "tma_wait",
    "wait_copies",
    "wgmma",
    "wgmma_wait",
]
