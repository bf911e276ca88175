"""Flash attention's forward pass, on any card and on Hopper. `17_attention.py` runs both.

q is (batch, heads, queries, depth), and k and v are (batch, fewer heads, keys, depth). A warp owns
16 queries. It goes through the keys a tile at a time, and keeps for each query the largest score so
far, the sum of the exponentials below that, and their weighted sum of v.
"""

import functools
import math

import numpy as np
from numba import cuda

import devkit as dk
from devkit import tile

LOG2_E, LOWEST = math.log2(math.e), -1e30  # A row whose scores are all below this counts as masked.


@functools.cache
def softmax_steps(depth, is_causal, has_change):
    """Return the device functions that both kernels share."""
    scale = depth**-0.5
    gain = LOG2_E if has_change else LOG2_E * scale  # Without a change, one multiply does both.

    @cuda.jit(device=True, forceinline=True)
    def exponentials(scores, top, total, change, corner, keys):
        """Turn scores into weights. Return the new top and total, and how the old sums shrink."""
        if has_change:
            scores[:] = tile.apply(scores * scale, corner, change)
        row, column = corner[2:]
        if column + scores.columns > (min(row + 1, keys) if is_causal else keys):
            rows, columns = tile.indices(scores)
            last = min(rows + (row - column), keys - 1 - column) if is_causal else keys - 1 - column
            scores[:] = dk.where(columns <= last, scores, -math.inf)
        higher = max(top, scores.max(1) * gain)
        shrink = dk.approx.exp2(top - higher)
        scores[:] = dk.approx.exp2(dk.fma(scores, gain, -higher))
        return higher, dk.fma(total, shrink, scores.sum(1)), shrink

    @cuda.jit(device=True, forceinline=True)
    def finish(sums, top, total, log_sums, corner):
        """Write each row's log-sum-exp, and return the result. A masked row gives 0."""
        tile.store(log_sums, corner, (top + dk.approx.log2(total)) * (1 / LOG2_E))
        return sums * dk.where(total == 0, 0, dk.approx.reciprocal(total))

    return exponentials, finish


@functools.cache
def for_any_card(dtype, depth, is_causal, has_change):
    exponentials, finish = softmax_steps(depth, is_causal, has_change)

    @cuda.jit(launch_bounds=128)
    def attention(q, k, v, out, log_sums, change):
        k_tile = tile.shared(dtype, 64, depth)
        v_tile, head, batch = k_tile[1], cuda.blockIdx.y, cuda.blockIdx.z
        own = head // (q.shape[1] // k.shape[1])
        first, keys = cuda.blockIdx.x * 64, k.shape[2]
        row = first + cuda.threadIdx.x // 32 * 16
        queries = tile.load(q, (batch, head, row, 0), 16, depth)
        sums, top, total = (
            tile.accumulator(16, depth),
            tile.full(16, 1, LOWEST),
            tile.full(16, 1, 0),
        )
        for key in range(0, min(first + 64, keys) if is_causal else keys, 64):
            tile.copy_async(k_tile, k, (batch, own, key, 0))
            tile.copy_async(v_tile, v, (batch, own, key, 0))
            tile.commit_copies()
            tile.wait_copies()
            cuda.syncthreads()
            scores = tile.accumulator(16, 64)
            tile.multiply(scores, queries, k_tile.T)
            top, total, shrink = exponentials(
                scores, top, total, change, (batch, head, row, key), keys
            )
            sums *= shrink
            tile.multiply(sums, scores.astype(dtype), v_tile)
            cuda.syncthreads()
        corner = batch, head, row, 0
        tile.store(out, corner, finish(sums, top, total, log_sums, corner))

    return attention


KEYS, STAGES = 128, 2  # Hopper's tile of keys, and how many of them are in shared memory


def warpgroups(depth):
    """Shallow heads have more exponentials for each product, so more warpgroups share the work."""
    return 3 if depth == 64 else 2


@functools.cache
def for_hopper(dtype, depth, is_causal, has_change):
    """One thread loads tiles with TMA. The warpgroups take turns at the tensor cores, so that one
    multiplies while the others take exponentials. A block stays, and takes tile after tile."""
    exponentials, finish = softmax_steps(depth, is_causal, has_change)
    groups = warpgroups(depth)
    rows, warps, line = 64 * groups, 4 * groups, 2 * depth
    usual, few, many = (168, 24, 240) if groups == 2 else (128, 32, 160)  # registers
    k_offset, v_offset = 2 * rows * line, (2 * rows + STAGES * KEYS) * line
    rings = v_offset + STAGES * KEYS * line

    @cuda.jit(device=True, forceinline=True)
    def work_at(turn, shape, keys):
        """Return a tile's batch, head and first row, and its tiles of keys: 0 to skip it.

        A block takes a long causal tile and then a short one, so that all finish together.
        """
        count = np.uint32(shape[2] + rows - 1) // np.uint32(rows)
        work = np.uint32(cuda.blockIdx.x + (turn >> is_causal) * cuda.gridDim.x)
        matrix, near = divmod(work, np.uint32(count + 1 >> 1 if is_causal else count))
        far, is_second = np.int64(count - 1 - near), is_causal and turn & 1
        first = np.int64(near if is_second else far) * rows
        steps = ((min(first + rows, keys) if is_causal else keys) + KEYS - 1) // KEYS
        batch, head = divmod(matrix, np.uint32(shape[1]))
        return np.int64(batch), np.int64(head), first, 0 if is_second and near == far else steps

    @cuda.jit(launch_bounds=(32 * warps + 128, 1))
    def attention(q, k, v, out, log_sums, change):
        q_tile = tile.shared(dtype, rows, depth)
        k_tiles, v_tiles = (
            tile.shared(dtype, KEYS, depth, k_offset),
            tile.shared(dtype, KEYS, depth, v_offset),
        )
        q_ring, k_ring = tile.pipeline(rings, 1, warps), tile.pipeline(rings + 16, STAGES, warps)
        v_ring = tile.pipeline(rings + 16 + 16 * STAGES, STAGES, warps)
        warp = dk.shuffle(np.int32(cuda.threadIdx.x >> 5), 0)  # Now ptxas knows that it is uniform.
        shape, keys, turn, tiles, step = q.array.shape, k.array.shape[2], 0, 0, 0
        batch, head, first, steps = work_at(0, shape, keys)
        if warp >= warps:
            tile.set_registers(few, usual)
            while cuda.threadIdx.x == 32 * warps and batch < shape[0]:
                own = np.uint32(head) // (np.uint32(shape[1]) // np.uint32(k.array.shape[1]))
                for n in range(steps):
                    stage, full = tile.acquire(k_ring, step, k_tiles.nbytes)
                    tile.tma_load(k_tiles[stage], k, (batch, own, n * KEYS, 0), full)
                    if n == 0:
                        tile.tma_load(
                            q_tile,
                            q,
                            (batch, head, first, 0),
                            tile.acquire(q_ring, tiles, q_tile.nbytes)[1],
                        )
                    stage, full = tile.acquire(v_ring, step, v_tiles.nbytes)
                    tile.tma_load(v_tiles[stage], v, (batch, own, n * KEYS, 0), full)
                    step += 1
                turn, tiles = turn + 1, tiles + (steps > 0)
                batch, head, first, steps = work_at(turn, shape, keys)
            return
        tile.set_registers(many, usual)
        group, scores, sums = warp >> 2, tile.accumulator(16, KEYS), tile.accumulator(16, depth)
        queries, following = q_tile.part(group, groups), 1 + (group + 1) % groups
        result = tile.shared(dtype, 16, depth, rows * line)[warp]
        if group == groups - 1:
            tile.arrive(1, 256)
        while batch < shape[0]:
            row, top, total = first + 16 * warp, tile.full(16, 1, LOWEST), tile.full(16, 1, 0)
            if steps:
                tile.receive(q_ring, tiles)
                stage = tile.receive(k_ring, step)
                tile.sync(1 + group, 256)
                tile.wgmma(scores, queries, k_tiles[stage].T, False)
                tile.arrive(following, 256)
                tile.wgmma_wait(scores)
                tile.release(k_ring, step)
                top, total, _ = exponentials(
                    scores, top, total, change, (batch, head, row, 0), keys
                )
                weights, values = scores.astype(dtype), v_tiles[tile.receive(v_ring, step)]
                sums[:] = 0
                for n in range(1, steps):  # The next scores are multiplied with the last weights.
                    stage = tile.receive(k_ring, step + 1)
                    tile.sync(1 + group, 256)
                    tile.wgmma(scores, queries, k_tiles[stage].T, False)
                    tile.wgmma(sums, weights, values)
                    tile.arrive(following, 256)
                    tile.wgmma_wait(scores, 1, done=True)
                    tile.release(k_ring, step + 1)
                    corner = batch, head, row, n * KEYS
                    top, total, shrink = exponentials(scores, top, total, change, corner, keys)
                    # With no barrier here, ptxas would wait for the sums before the exponentials.
                    values = v_tiles[tile.receive(v_ring, step + 1)]
                    tile.wgmma_wait(sums)
                    tile.release(v_ring, step)
                    weights, step = scores.astype(dtype), step + 1
                    sums *= shrink
                tile.release(q_ring, tiles)
                tile.wgmma(sums, weights, values)
                tile.tma_wait()  # The last tile's result has left shared memory.
                tile.wgmma_wait(sums)
                tile.release(v_ring, step)
                tile.store(
                    result, (0, 0), finish(sums, top, total, log_sums, (batch, head, row, 0))
                )
                tile.tma_fence()
                cuda.syncwarp()
                if cuda.laneid == 0:
                    tile.tma_store(out, (batch, head, row, 0), result)
                tiles, step = tiles + 1, step + 1
            turn += 1
            batch, head, first, steps = work_at(turn, shape, keys)
        tile.tma_wait()

    return attention, rings + 16 * (1 + 2 * STAGES)


def attention(q, k, v, out, log_sums, causal=False, change=dk.identity, multiprocessors=0):
    """Write softmax(change(q @ k.mT / sqrt(depth))) @ v to `out`, and each row's log-sum-exp.

    `log_sums` is float32, of shape (batch, heads, queries, 1). In `change`, `at.row` is the query,
    `at.column` the key and `at.batch` the batch and head. With `causal`, query i sees keys 0 to i.
    A number of `multiprocessors` picks the Hopper kernel.
    """
    (batches, heads, queries, depth), dtype = q.shape, np.dtype(str(q.dtype).removeprefix("torch."))
    if depth not in (64, 128) or dtype.name not in ("float16", "bfloat16"):
        raise ValueError(f"q must be float16 or bfloat16 with a depth of 64 or 128, not {q.shape}")
    if k.shape != v.shape or (k.shape[0], k.shape[3]) != (batches, depth) or heads % k.shape[1]:
        raise ValueError(f"k and v of shapes {k.shape} and {v.shape} do not go with q's {q.shape}")
    form = dtype, depth, causal, change is not dk.identity
    if not (multiprocessors and queries and k.shape[2]):
        grid = -(-queries // 64), heads, batches
        dk.launch(
            for_any_card(*form), grid, 128, q, k, v, out, log_sums, change, shared=256 * depth
        )
        return
    (kernel, shared), groups = for_hopper(*form), warpgroups(depth)
    maps = map(tile.TensorMap, (q, k, v, out), (64 * groups, KEYS, KEYS, 16))
    dk.launch(kernel, multiprocessors, 128 * (groups + 1), *maps, log_sums, change, shared=shared)
