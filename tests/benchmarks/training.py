"""Backward passes, beside the faster of eager torch and torch.compile."""

import functools
import itertools
import statistics

import devkit as dk
from samples.timing import median_seconds

from .graphs import graph_of
from .registry import Measurement, benchmark

MLP_SIZES = (8192, 4096, 14336), (16384, 1024, 2816)
MEANING = "speed over the faster of eager torch and torch.compile"


def tracked(*shapes, scale=1.0):
    import torch

    made = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * scale for shape in shapes)
    return [x.requires_grad_() for x in made]


def contenders(ours, theirs):
    import torch

    torch.compiler.reset()
    return {"devkit": ours, "torch": theirs, "torch.compile": torch.compile(theirs, dynamic=False)}


def checked(calls):
    """Each call returns gradients, which must agree with torch.compile's."""
    for found, expected in zip(calls["devkit"](), calls["torch.compile"](), strict=True):
        assert (found.float() - expected).norm() < 0.02 * expected.float().norm()
    return calls


def steps(functions, inputs):
    import torch

    g = torch.randn_like(functions["torch"](*inputs))
    return checked(
        {
            name: lambda f=f: torch.autograd.grad(f(*inputs), inputs, g)
            for name, f in functions.items()
        }
    )


def ratio_of(seconds):
    return min(seconds["torch"], seconds["torch.compile"]) / seconds["devkit"]


def peak_bytes(call):
    import torch

    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def mlp_steps(rows, width, hidden):
    import torch.nn.functional as F

    def ours(x, gain, up, down):
        return dk.matmul(dk.matmul(dk.rms_norm(x, gain), up.T, gate=dk.silu), down.T)

    def theirs(x, gain, up, down):
        gate, value = F.linear(F.rms_norm(x, (width,), gain, 1e-6), up).chunk(2, -1)
        return F.linear(F.silu(gate) * value, down)

    weights = tracked((2 * hidden, width), (width, hidden), scale=width**-0.5)
    return steps(contenders(ours, theirs), tracked((rows, width), width) + weights)


@benchmark
def train_mlp():
    seconds, peaks, ratios = {}, {}, []
    for sizes in MLP_SIZES:
        calls, label = mlp_steps(*sizes), " x ".join(map(str, sizes))
        times = median_seconds(calls, rounds=7, repeats=4)
        ratios.append(ratio_of(times))
        seconds |= {f"{name}, {label}": time * 1e6 for name, time in times.items()}
        peaks |= {f"peak MiB of {n}, {label}": peak_bytes(call) >> 20 for n, call in calls.items()}
    return Measurement(statistics.geometric_mean(ratios), MEANING, seconds, peaks)


def row_gradients(name, shape):
    """Return the calls that run the backward pass alone."""
    import torch._functorch.config

    from .sweep.cases import ROW_JOBS

    torch._functorch.config.donated_buffer = False  # Otherwise a compiled backward runs only once.
    x, w = tracked(shape, shape[-1])
    inputs, g = [x] if name == "softmax" else [x, w], torch.randn_like(x)
    results = {who: f(x, w) for who, f in contenders(*ROW_JOBS[name]).items()}
    backward = functools.partial(
        torch.autograd.grad, inputs=inputs, grad_outputs=g, retain_graph=True
    )
    return checked({who: functools.partial(backward, y) for who, y in results.items()})


@benchmark
def rows_backward():
    import torch

    from .sweep.cases import ROW_JOBS, SHAPES
    from .sweep.measuring import eager_microseconds, in_turns, replay_microseconds

    microseconds, ratios, eager_ratios = {}, [], []
    for name, shape in itertools.product(ROW_JOBS, SHAPES["rows"]):
        # A backward pass runs on its forward pass's stream, so the capture must be there too.
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            calls = row_gradients(name, shape)
            eager_ratios.append(ratio_of(in_turns(lambda f: eager_microseconds(f, 20), calls)))
            graphs = {who: graph_of([call] * 4, stream) for who, call in calls.items()}
            times = in_turns(lambda graph: replay_microseconds(graph) / 4, graphs)
        ratios.append(ratio_of(times))
        label = f"{name} {shape[0]} x {shape[1]}"
        microseconds[f"devkit, {label}"] = times.pop("devkit")
        microseconds[f"peer, {label}"] = min(times.values())
    outcomes = {
        "lowest ratio": round(min(ratios), 3),
        "ratio of eager calls": round(statistics.geometric_mean(eager_ratios), 3),
    }
    return Measurement(statistics.geometric_mean(ratios), MEANING, microseconds, outcomes)


@benchmark
def cross_entropy():
    import torch

    labels = torch.randint(128256, (8192,), device="cuda")
    functions = contenders(
        lambda x: dk.cross_entropy(x, labels),
        lambda x: torch.nn.functional.cross_entropy(x.float(), labels, reduction="none"),
    )
    seconds = median_seconds(steps(functions, tracked((8192, 128256))), rounds=5, repeats=4)
    return Measurement.of_seconds(ratio_of(seconds), MEANING, seconds)
