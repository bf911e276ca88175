"""Comparing devkit's values and gradients with torch's in float64."""

import pytest

import devkit as dk

torch = pytest.importorskip("torch")
F, DEVICE = torch.nn.functional, "cuda" if dk.uses_gpu() else "cpu"
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5, torch.float64: 1e-9}
joins_while_tracing = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="before 2.9, torch.compile cannot trace | on an object"
)


def on_a_gpu(*cases):
    return [pytest.param(*case, marks=pytest.mark.gpu) for case in cases]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def check(ours, theirs, *shapes, dtype=torch.float32):
    """Compare three calls on different values, since the third replays the second."""
    torch.manual_seed(0)
    for _ in range(3):
        _check_once(ours, theirs, shapes, dtype)


def _check_once(ours, theirs, shapes, dtype):
    narrow = [normal(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    wide = [
        x.detach().to(torch.promote_types(dtype, torch.float64)).requires_grad_() for x in narrow
    ]
    y, exact = ours(*narrow), theirs(*wide)
    g = torch.randn_like(y)
    found = y, *torch.autograd.grad(y, narrow, g)
    expected = exact, *torch.autograd.grad(exact, wide, g.to(exact.dtype))
    for number, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.shape == b.shape
        assert (a - b).norm() <= TOLERANCES[dtype.to_real()] * b.norm(), number


@dk.epilog
def snake(v, at, rate, floor=0.5):
    return v + dk.sin(v * dk.load(rate, at)) ** 2 * floor


def snake_in_torch(v, rate):
    return v + torch.sin(v * rate) ** 2 * 0.5
