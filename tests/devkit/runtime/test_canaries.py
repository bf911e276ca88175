"""Every operation writes its outputs and nothing else, on first and on repeated calls.

Arguments, results and workspace lie among canary bytes. Each case keeps its Python objects, and
the tensors inside them get new memory, shapes, strides and dtypes in place between calls.
"""

import functools
import math
import os

import numpy as np
import pytest

import devkit as dk
from devkit.runtime.arrays import tensors
from devkit.runtime.calls import forget_plans

torch = pytest.importorskip("torch")
F = torch.nn.functional
CANARY, MARGIN = 0xA5, 256
HALVES, FLOATS = [torch.float16, torch.bfloat16], [torch.float16, torch.bfloat16, torch.float32]
SEEDS = int(os.environ.get("DEVKIT_TEST_SEEDS", 6 if dk.uses_gpu() else 1))


class World:
    """The tensors of a case, by name. Calls with one `geometry` differ only in their memory."""

    def __init__(self):
        self.device, self.tensors, self.objects = "cuda" if dk.uses_gpu() else "cpu", {}, {}

    def begin(self, geometry):
        self.rng, self.blocks, self.outputs, self.inputs = (
            np.random.default_rng(geometry),
            [],
            [],
            [],
        )

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def extent(self, most):
        """Return an extent that is often a multiple of a vector, and otherwise anything."""
        unit = self.pick([1, 1, 4, 8, 32, 64])
        return unit * int(self.rng.integers(1, max(1, most // unit) + 1))

    def shape(self, rows=40, columns=200):
        return *self.pick([(), (), (2,)]), self.extent(rows), self.extent(columns)

    def guarded(self, shape, dtype, is_aligned=True):
        size = math.prod(shape) * dtype.itemsize
        start = MARGIN if is_aligned else MARGIN + -size % 64
        block = torch.full((size + 2 * MARGIN,), CANARY, dtype=torch.uint8, device=self.device)
        self.blocks.append(block)
        return block[start : start + size].view(dtype).view(shape)

    def allocate(self, shape, dtype):
        """Align a new array only as far as its size is, as the allocator's guard mode does."""
        self.outputs.append(made := self.guarded(shape, dtype, is_aligned=False))
        return made

    def view(self, shape, dtype):
        kind = self.pick(["dense", "dense", "padded", "padded", "shifted", "strided", "turned"])
        *rest, last = shape
        if kind == "turned" and rest:
            return self.guarded((*rest[:-1], last, rest[-1]), dtype).mT
        cuts = {
            "padded": (last + 64 - last % 64, 0, 1),
            "shifted": (last + 3, 1, 1),
            "strided": (2 * last, 1, 2),
        }
        width, start, step = cuts.get(kind, (last, 0, 1))
        return self.guarded((*rest, width), dtype)[..., start::step][..., :last]

    def tensor(self, name, shape, dtype, values=None):
        view = self.view(shape, dtype)
        view.copy_(torch.randint(-2, 3, shape) if values is None else torch.as_tensor(values))
        tensor = self.tensors.setdefault(name, torch.empty(0, device=self.device))
        tensor.data = view
        return tensor

    def input(self, *args):
        self.inputs.append(tensor := self.tensor(*args))
        return tensor

    def output(self, *args):
        self.outputs.append(tensor := self.tensor(*args))
        return tensor

    def maybe_output(self, *args):
        return self.output(*args) if self.rng.random() < 0.7 else None

    def kept(self, name, make):
        """Return the object from the first call, which has seen its tensors change since."""
        return self.objects[name] if name in self.objects else self.objects.setdefault(name, make())

    def mx_output(self, shape, layout, axis=-1):
        like = dk.mx.zeros_like(np.empty(shape), layout=layout, axis=axis)
        parts = (self.output(n, getattr(like, n).shape, torch.uint8, 0) for n in ("data", "scales"))
        return dk.mx.MXArray(*parts, layout=layout, axis=axis)

    def check(self, call, expected):
        """`expected` has the value of the call, and then pairs of a side output and its values."""
        before, given = [block.clone() for block in self.blocks], list(self.outputs)
        versions = [tensor._version for tensor in self.inputs + given]
        value = call()
        changes = [t._version > n for t, n in zip(self.inputs + given, versions, strict=True)]
        assert changes == [False] * len(self.inputs) + [True] * len(given)
        for found, wanted in [(value, expected[0]), *expected[1:]]:
            found = found if isinstance(found, torch.Tensor) else found.dequantize()
            tolerance = torch.finfo(found.dtype).eps if found.is_floating_point() else 0
            torch.testing.assert_close(
                found.double(), wanted.double(), rtol=8 * tolerance, atol=16 * tolerance
            )
        before += [torch.full_like(block, CANARY) for block in self.blocks[len(before) :]]
        for block, old in zip(self.blocks, before, strict=True):
            changed = block != old
            for out in self.outputs:
                if out.untyped_storage().data_ptr() == block.data_ptr():
                    size, offset = out.itemsize, out.storage_offset() * out.itemsize
                    changed.as_strided(
                        (*out.shape, size), (*(size * s for s in out.stride()), 1), offset
                    ).zero_()
            assert not changed.any()


def apply(w):
    shape, dtype = w.shape(), w.pick(FLOATS)
    x, b = w.input("x", shape, dtype), w.input("b", shape[-1:], w.pick(FLOATS))
    out, epilog = (
        w.maybe_output("out", shape, w.pick(FLOATS)),
        w.kept("e", lambda: dk.bias(b) | dk.relu),
    )
    return lambda: dk.apply(x, epilog, out), (x.double() + b).relu()


@dk.epilog
def mirrored(v, at, x):
    for lane in range(len(v)):
        v = v.replace(lane, dk.load(x, (*at.index[:-1], x.shape[-1] - 1 - at.column - lane), 2).x)
    return v


def apply_in_place(w):
    x = w.output("x", w.shape(), w.pick(FLOATS))
    epilog = w.kept("e", lambda: mirrored(x))
    return lambda: dk.apply(x, epilog, out=x), x.flip(-1)


def apply_flat(w):
    """With no gaps in memory, any width is flat."""
    shape, dtype = (w.extent(9), w.extent(9), w.extent(30)), w.pick(FLOATS)
    x, saved = (w.guarded(shape, dtype, w.pick([0, 1])) for _ in range(2))
    x.copy_(torch.randint(-2, 3, shape))
    w.outputs.append(saved)
    b = w.input("b", shape[1:2], dtype)
    z = x.double() + b[:, None]
    return lambda: dk.apply(x, dk.bias(b, 1) | dk.stages.save(saved)), z, (saved, z)


def side_outputs(w, z):
    """Return an epilog that has every side output, and their values when it runs over `z`."""
    *batch, rows, columns = z.shape
    bits = np.packbits((z >= 0).cpu().numpy(), axis=-1, bitorder="little")
    pairs = {
        "save": (w.output("saved", z.shape, torch.float32), z),
        "relu_mask": (
            w.output("mask", bits.shape, torch.uint8, 0),
            torch.tensor(bits).to(z.device),
        ),
        "row_sums": (w.output("rows", (*batch, rows), torch.float32, 0), z.sum(-1)),
        "column_sums": (w.output("columns", (*batch, columns), torch.float32, 0), z.sum(-2)),
        "amax": (w.output("amax", (1,), torch.float32, 0), z.abs().max().reshape(1)),
    }
    stages = (getattr(dk.stages, name)(array) for name, (array, _) in pairs.items())
    return w.kept("e", lambda: functools.reduce(dk.Epilog.__or__, stages)), pairs.values()


def apply_with_side_outputs(w):
    x = w.input("x", w.shape(), w.pick(HALVES))
    epilog, sides = side_outputs(w, x.double())
    return lambda: dk.apply(x, epilog), x, *sides


def quantize(w):
    x, layout, axis = (
        w.input("x", w.shape(150), w.pick(FLOATS)),
        w.pick(["rows", "tiled"]),
        w.pick([-1, -2]),
    )
    out = w.mx_output(x.shape, layout, axis) if w.pick([0, 1]) else None
    format = "e4m3" if out else w.pick(["e4m3", "e2m1"])
    return lambda: dk.mx.quantize(x, format, layout=layout, axis=axis, out=out), x


def quantize_both_axes_and_relayout(w):
    x, side = w.input("x", w.shape(150), w.pick(HALVES)), w.pick([0, 1])
    return lambda: dk.mx.quantize_both_axes(x)[side].with_layout("tiled"), x


def quantize_per_tensor(w):
    x, scale = w.input("x", w.shape(), w.pick(FLOATS)), w.pick([None, 0.5])
    return lambda: dk.mx.quantize_per_tensor(x, scale=scale), x


def norms(w):
    shape, dtype, is_centred = (
        w.shape(*w.pick([(9, 600), (2, 40000)])),
        w.pick(FLOATS),
        w.pick([0, 1]),
    )
    x, skip, weight = (
        w.input(n, s, dtype) for n, s in (("x", shape), ("r", shape), ("w", shape[-1:]))
    )
    total, out, h = (
        w.output("h", shape, dtype),
        w.maybe_output("out", shape, dtype),
        x.double() + skip,
    )
    ours, theirs = (dk.layer_norm, F.layer_norm) if is_centred else (dk.rms_norm, F.rms_norm)
    call = functools.partial(ours, x, weight, eps=0.5, residual=skip, residual_out=total, out=out)
    return call, theirs(h, shape[-1:], weight.double(), eps=0.5), (total, h)


def softmax(w):
    x = w.input("x", w.shape(3, w.pick([100, 40000])), w.pick(FLOATS))
    out = w.maybe_output("out", x.shape, x.dtype)
    return lambda: dk.softmax(x, out=out), x.double().softmax(-1)


def rows_into_mx(w):
    shape = w.shape(9)
    x = w.input("x", shape, w.pick(HALVES), 2 * torch.randint(0, 2, shape) - 1)
    out = w.mx_output(shape, w.pick(["rows", "tiled"]))
    return lambda: dk.rms_norm(x, eps=0, out=out), x


def swiglu(w):
    shape, dtype = w.shape(), w.pick(FLOATS)
    gate, up, out = (
        w.input("g", shape, dtype),
        w.input("u", shape, dtype),
        w.maybe_output("o", shape, dtype),
    )
    return lambda: dk.swiglu(gate, up, out=out), F.silu(gate.double()) * up


def factors(w, dtypes=HALVES):
    """On a GPU they are large enough for every kernel, for copies and for parts of K."""
    large, dtype = dk.uses_gpu(), w.pick(dtypes)
    *batch, m, n = w.shape(w.pick([20, 600 if large else 70]), 600 if large else 70)
    k = w.extent(w.pick([100, 6000 if large else 1200]))
    return w.input("a", (*batch, m, k), dtype), w.input("b", (n, k), dtype).mT


def matmul(w):
    a, b = factors(w, HALVES + FLOATS)
    z = a.double() @ b.double()
    out = w.maybe_output("out", z.shape, a.dtype)
    return lambda: dk.matmul(a, b, out=out), z


def matmul_into_c(w):
    a, b = factors(w)
    z = a.double() @ b.double()
    c, scale = w.output("c", z.shape, a.dtype), w.input("scale", z.shape[-1:], torch.float32)
    return lambda: dk.matmul(a, b, c=c, b_scale=scale, out=c), z * scale + c


def matmul_with_side_outputs(w):
    a, b = factors(w)
    epilog, sides = side_outputs(w, z := a.double() @ b.double())
    return lambda: dk.matmul(a, b, epilog, dtype=torch.float32), z, *sides


def matmul_of_mx_with_a_gate(w):
    a, b = factors(w)
    z, layout = a.double() @ b.double(), w.pick(["rows", "tiled"])
    out, twice = w.maybe_output("out", z.shape, torch.float32), torch.cat([b, b], -1)
    options = {"out": out, "dtype": torch.float32, "gate": dk.relu6}
    return lambda: dk.matmul(a, dk.mx.quantize(twice, layout=layout, axis=0), **options), z.clamp(
        0, 6
    ) * z


def matmul_into_mx(w):
    a, b = factors(w)
    z = a.double() @ b.double()
    out = w.mx_output(z.shape, w.pick(["rows", "tiled"]))
    return lambda: dk.matmul(a, b, dk.relu6, out), z.clamp(0, 6)


def matmul_of_quantised_weights(w):
    a, b = factors(w)
    z, format, layout = a.double() @ b.double(), w.pick(["e4m3", "e2m1"]), w.pick(["rows", "tiled"])
    out = w.maybe_output("out", z.shape, a.dtype)
    return lambda: dk.matmul(a, dk.mx.quantize(b, format, layout=layout, axis=0), out=out), z


def matmul_of_other_types(w):
    a, b = factors(w, [torch.int8, torch.float32, torch.float64])
    a = a[..., : w.pick([1, 3, None]), :]
    z, dtype = a.double() @ b.double(), torch.int32 if a.dtype == torch.int8 else a.dtype
    out, precision = w.maybe_output("out", z.shape, dtype), w.pick([None, "tf32"])
    options = {"precision": precision} if precision and a.dtype == torch.float32 else {}
    return lambda: dk.matmul(a, b, out=out, **options), z


def matmul_in_groups(w):
    m, n, k = (w.extent(600 if dk.uses_gpu() else 70) for _ in range(3))
    count, dtype, format = w.pick([1, 3, 9]), w.pick(FLOATS), w.pick([None, "e2m1"])
    a, b = w.input("a", (m, k), dtype), w.input("b", (count, n, k), dtype).mT
    cuts = sorted(w.rng.integers(0, m + 1, count - 1).tolist())
    ends, out = w.input("ends", (count,), torch.int32, [*cuts, m]), w.output("out", (m, n), dtype)
    z = torch.cat([x @ y for x, y in zip(a.double().tensor_split(cuts), b.double(), strict=True)])

    def call():
        return dk.matmul(
            a, dk.mx.quantize(b, format, axis=1) if format else b, out=out, groups=ends
        )

    return call, z


def sparse(w):
    size, trailing, is_transposed = w.extent(90), w.pick([(), (w.extent(20),)]), w.pick([0, 1])
    x, data = w.input("x", (size, *trailing), torch.float32), w.input("d", (2, size), torch.float32)
    dense = torch.diag(data[0]) + torch.diag(data[1, 1:], 1)
    if w.pick([0, 1]):
        a = dk.sparse.DIA(data, [0, 1], dense.shape)
        w.inputs, w.outputs = w.inputs + w.outputs, []  # It has allocated its offsets.
    else:
        columns = torch.arange(size).repeat(size)
        parts = (
            ("v", dense.flatten(), torch.float32),
            ("i", columns, torch.int32),
            ("p", size * torch.arange(size + 1), torch.int64),
        )
        a = dk.sparse.CSR(*(w.input(n, v.shape, dtype, v) for n, v, dtype in parts), dense.shape)
    out, a = w.maybe_output("out", x.shape, x.dtype), a.T if is_transposed else a
    return lambda: dk.sparse.matmul(a, x, out=out), (
        dense.T if is_transposed else dense
    ).double() @ x.double()


FINER_SCALES = [{"format": "nvfp4"}, {"block": (1, 128)}, {"block": (128, 128)}]


def quantize_with_finer_scales(w):
    x, options = w.input("x", w.shape(150, 300), w.pick(HALVES)), w.pick(FINER_SCALES)
    axis = w.pick([-1, -2])
    return lambda: dk.mx.quantize(x, axis=axis, **options), x


def matmul_with_finer_scales(w):
    (a, b), options, has_both = factors(w), w.pick(FINER_SCALES), w.pick([0, 1])
    z = a.double() @ b.double()
    out = w.output("out", z.shape, torch.bfloat16)

    def call():
        left = dk.mx.quantize(a, block=(1, 128)) if has_both else a
        return dk.matmul(left, dk.mx.quantize(b, axis=0, **options), out=out)

    return call, z


def cross_entropy(x, labels):
    return F.cross_entropy(x.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape)


def gradients(w):
    shape, dtype = w.shape(*w.pick([(9, 600), (2, 40000)])), w.pick(FLOATS)
    x, weight = w.input("x", shape, dtype), w.input("w", shape[-1:], dtype)
    labels = w.input("l", shape[:-1], torch.int64, w.rng.integers(0, shape[-1], shape[:-1]))
    ours, theirs = w.pick(
        [
            (lambda x, _: dk.cross_entropy(x, labels), lambda x, _: cross_entropy(x, labels)),
            (lambda x, _: dk.softmax(x), lambda x, _: x.softmax(-1)),
            (
                lambda x, weight: dk.layer_norm(x, weight, eps=0.5),
                lambda x, weight: F.layer_norm(x, shape[-1:], weight, eps=0.5),
            ),
        ]
    )

    def gradient(function, *arguments):
        leaves = [tensor.detach().requires_grad_() for tensor in arguments]
        y = function(*leaves)
        return torch.autograd.grad(
            y, leaves[0], (torch.ones_like(y).double().cumsum(-1) % 3).to(y)
        )[0]

    return lambda: gradient(ours, x, weight), gradient(theirs, x.double(), weight.double())


CASES = [
    *(apply, apply_flat, apply_in_place, apply_with_side_outputs),
    *(swiglu, norms, softmax, rows_into_mx, sparse),
    *(quantize, quantize_both_axes_and_relayout, quantize_per_tensor),
    *(matmul, matmul_into_c, matmul_with_side_outputs, matmul_of_mx_with_a_gate, matmul_into_mx),
    *(matmul_of_quantised_weights, matmul_of_other_types, matmul_in_groups),
    *(quantize_with_finer_scales, matmul_with_finer_scales, gradients),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("case", CASES)
def test_only_the_outputs_change(monkeypatch, case, seed):
    forget_plans()
    world = World()
    torch.manual_seed(seed)
    monkeypatch.setattr(
        tensors,
        "maker",
        lambda _, shape, dtype: lambda: world.allocate(shape, tensors.to_torch_dtype(dtype)),
    )
    try:
        for geometry in (0, 0, 0, 1, 1, 1, 0):  # The third of a kind takes the native path.
            world.begin([seed, geometry, CASES.index(case)])
            call, *expected = case(world)
            world.check(call, expected)
    finally:
        forget_plans()  # They hold this test's allocator.
