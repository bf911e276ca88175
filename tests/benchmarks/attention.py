"""The course's attention kernel for Hopper, on 16384 tokens of 2048 features in bfloat16."""

import itertools
import statistics

from numba import cuda

import devkit as dk
from samples import attention as sample
from samples.timing import median_seconds

from .registry import Measurement, benchmark

TOKENS, FEATURES, CAP = 16384, 2048, 30.0


@dk.epilog
def soft_cap(v, at):
    return dk.approx.tanh(v * (1 / CAP)) * CAP


def calls_for(depth, is_causal, length, peer, change=dk.identity):
    import torch

    shape = TOKENS // length, FEATURES // depth, length, depth
    q, k, v, out = torch.randn(4, *shape, device="cuda", dtype=torch.bfloat16)
    log_sums, count = (
        q.new_empty(*shape[:3], 1).float(),
        cuda.get_current_device().MULTIPROCESSOR_COUNT,
    )

    def ours():
        sample.attention(q, k, v, out, log_sums, is_causal, change, count)

    ours()
    assert (out - peer(q, k, v)).float().norm() < 0.01 * out.float().norm()
    return {"devkit": ours, "peer": lambda: peer(q, k, v)}


def by_cudnn(is_causal):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    def peer(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    return peer


def compared(cases, peer_name):
    seconds, ratios = {}, []
    for label, calls in cases:
        ours, peer = median_seconds(calls, rounds=7, repeats=5).values()
        seconds |= {f"devkit, {label}": ours, f"{peer_name}, {label}": peer}
        ratios.append(peer / ours)
    return Measurement.of_seconds(
        statistics.geometric_mean(ratios), f"speed over {peer_name}'s", seconds
    )


@benchmark
def attention():
    cases = (
        (
            f"{n} tokens, heads of {depth}{', causal' * is_causal}",
            calls_for(depth, is_causal, n, by_cudnn(is_causal)),
        )
        for depth, is_causal, n in itertools.product((64, 128), (False, True), (2048, 8192))
    )
    return compared(cases, "cuDNN")


@benchmark
def attention_soft_cap():
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, query, key: key <= query, None, None, 8192, 8192)
    flex = torch.compile(flex_attention, dynamic=False)

    def capped(score, batch, head, query, key):
        return torch.tanh(score / CAP) * CAP

    calls = calls_for(128, True, 8192, lambda *qkv: flex(*qkv, capped, mask), soft_cap)
    return compared([("8192 tokens, heads of 128, causal", calls)], "FlexAttention")
