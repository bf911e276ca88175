"""What every rank runs: `job.py GROUP BACKEND`. Each knows all inputs, and so all results."""

import contextlib
import sys

import numpy as np
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit import distributed
from tests.devkit.mx import oracle

KIND, BACKEND = sys.argv[1:]
if KIND == "mpi":
    group = distributed.MPIProcessGroup().communicator
else:
    import torch

    torch.distributed.init_process_group(KIND)
    group = torch.distributed.group.WORLD
    # This is never where all the buffers lie, and the collectives must not care.
    torch.set_default_device("cuda" if dk.uses_gpu() and torch.cuda.is_available() else "meta")
context = distributed.initialize(0, group, [BACKEND])
RANK, RANKS = context.rank, context.nranks
rng = np.random.default_rng(0)


def place(x):
    return cuda.to_device(x) if dk.uses_gpu() and x.size else x


def fetched(x):
    return x if isinstance(x, np.ndarray) else x.copy_to_host()


def inputs(*shapes):
    return [(rng.normal(size=s) * 4.0 ** rng.integers(-4, 4, s)).astype(np.float32) for s in shapes]


def sent(x):
    """What the wire makes of it."""
    if not x.size:
        return x
    elements, scales = oracle.quantized(x.ravel())
    return (elements * oracle.per_element(scales, x.size)).astype(np.float32).reshape(x.shape)


def total(terms):
    return sum(terms, np.float32(0))


@dk.epilog
def marked(v, at):
    return v + (at.columns + 100 * at.row).astype(np.float32)


def marks(x):
    return x + (np.arange(x.shape[1]) + 100 * np.arange(len(x))[:, None]).astype(np.float32)


def check_all_gather():
    xs = inputs(*[(3, 40)] * RANKS)
    result = distributed.all_gather(place(xs[RANK]), marked)
    assert_array_equal(fetched(result), marks(np.concatenate(list(map(sent, xs)))))
    xs = inputs(*[(5, (7 * rank + 3) % 10) for rank in range(RANKS)])
    result = distributed.all_gather(xs[RANK], marked, axis=1, uneven=True)
    assert_array_equal(result, marks(np.concatenate(list(map(sent, xs)), 1)))


def check_reduce_scatter():
    for shape in [(2 * RANKS, 64), (3, 13)]:
        xs = inputs(*[shape] * RANKS)
        expected = total(sent(np.array_split(x, RANKS)[RANK]) for x in xs)
        assert_array_equal(
            fetched(distributed.reduce_scatter(place(xs[RANK]), marked)), marks(expected)
        )


def check_all_reduce():
    for shape in [(70, 72), (5, 7)]:
        xs = inputs(*[shape] * RANKS)
        expected, x = total(map(sent, xs)), place(xs[RANK].copy())
        assert distributed.all_reduce(x, out=x) is x
        assert_array_equal(fetched(x), sent(expected) if RANKS > 2 else expected)
        bound = 2.2 * (2**-4 * total(map(abs, xs)) + 2**-17 * RANKS * abs(np.array(xs)).max())
        assert (abs(fetched(x) - np.sum(xs, 0, float)) <= bound).all()


def check_matmuls():
    x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(6, 11), (11, 9)])
    shards = np.array_split(w, RANKS, 1)
    result = distributed.column_parallel_matmul(place(x), place(shards[RANK].copy()), dk.relu)
    assert_array_equal(fetched(result), np.hstack([sent(np.maximum(x @ s, 0)) for s in shards]))
    pairs = list(zip(np.array_split(x, RANKS, 1), np.array_split(w, RANKS), strict=True))
    result = distributed.row_parallel_matmul(
        *(place(a.copy()) for a in pairs[RANK]), marked, scatter=True
    )
    assert_array_equal(
        fetched(result), marks(total(sent(np.array_split(a @ b, RANKS)[RANK]) for a, b in pairs))
    )


@contextlib.contextmanager
def refused(text):
    try:
        yield
    except (ValueError, TypeError) as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"nothing was raised for {text}")


def check_disagreements():
    x, is_last = np.ones((4, 8), np.float32), RANK == RANKS - 1
    with refused(f"rank {RANKS - 1}: the bias has 3 elements"):
        distributed.all_gather(x, dk.bias(np.ones(3, np.float32)) if is_last else None)
    with refused(f"rank {RANKS - 1}: a has shape"):
        distributed.row_parallel_matmul(x, x if is_last else x.T)
    if RANKS == 1:
        return
    with refused(f"the shape: rank 0 has [4, 8], and rank {RANKS - 1} has [3, 8]"):
        distributed.all_gather(x[is_last:])
    with refused("the dtype: rank 0 has float32"):
        distributed.all_reduce(x.astype(np.float16) if is_last else x)
    with refused("the format: rank 0 has e4m3"):
        distributed.reduce_scatter(x, format="e5m2" if is_last else "e4m3")
    with refused("the call: rank 0 has all_reduce"):
        (distributed.reduce_scatter if is_last else distributed.all_reduce)(x)


@cuda.jit
def fill(x):
    x[cuda.grid(2)] = cuda.threadIdx.x


def check_symmetric_memory():
    x = distributed.allocate_symmetric_memory((8, 32))
    distributed.allocate_symmetric_memory(0, np.uint8)  # left for finalize
    fill[1, x.shape](x)
    assert_array_equal(fetched(distributed.all_reduce(x))[:, 0], RANKS * np.arange(8))
    distributed.free_symmetric_memory(x)
    with refused("freed twice"):
        distributed.free_symmetric_memory(x)


for check in (
    check_disagreements,
    check_all_gather,
    check_reduce_scatter,
    check_all_reduce,
    check_matmuls,
):
    check()
if BACKEND != "group":
    check_symmetric_memory()
print(f"rank {RANK} agrees", flush=True)
if KIND != "mpi":  # The others leave it to the exit.
    distributed.finalize()
    torch.distributed.destroy_process_group()
    # Gloo's threads end with the last reference, and can abort a process that exits before them.
    del group, context
