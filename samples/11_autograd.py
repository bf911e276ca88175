"""Training a small model whose activation is your own. devkit derives its gradient. Needs torch."""

import math

import torch
from numba import cuda

import devkit as dk

from .course import ON_GPU, picture, report, size

DEVICE, STEPS = "cuda" if ON_GPU else "cpu", size(300, 12)
ROWS, INPUTS, WIDTH = size((8192, 64, 1024), (16, 4, 8))


@dk.epilog
def snake(v, at, rate):
    """This activation suits periodic data, and each column learns its own rate."""
    frequency = dk.load(rate, at)
    return v + dk.sin(frequency * v) ** 2 / frequency


def with_devkit(x, first, bias, rate, second):
    hidden = dk.matmul(x, first.T, dk.bias(bias) | snake(rate))  # One kernel does all three.
    return dk.matmul(hidden, second)


def with_torch(x, first, bias, rate, second):
    z = x @ first.T + bias
    return (z + torch.sin(rate * z) ** 2 / rate) @ second


@cuda.jit
def plain_layer(x, first, bias, rate, hidden):
    column, row = cuda.grid(2)
    z = bias[column]
    for k in range(x.shape[1]):
        z += x[row, k] * first[column, k]
    hidden[row, column] = z + math.sin(rate[column] * z) ** 2 / rate[column]


def new_parameters():
    torch.manual_seed(0)
    first, second = torch.randn(WIDTH, INPUTS) / INPUTS**0.5, torch.randn(WIDTH, 1) / WIDTH
    values = first, torch.zeros(WIDTH), torch.ones(WIDTH), second
    return [value.to(DEVICE).requires_grad_() for value in values]


def loss_of(model, parameters):
    loss = (model(x, *parameters) - target).square().mean()
    loss.backward()
    return loss.detach()


def train(model):
    parameters, losses = new_parameters(), []
    optimizer = torch.optim.Adam(parameters, lr=size(3e-3, 3e-2))
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss_of(model, parameters))
        optimizer.step()
    return torch.stack(losses).cpu()


torch.manual_seed(1)
x = torch.randn(ROWS, INPUTS, device=DEVICE)
target = torch.sin(2 * x[:, :1]) + x[:, 1:2]
ours, theirs = train(with_devkit), train(with_torch)
print(f"The loss fell from {ours[0]:.3f} to {ours[-1]:.3f}, and torch's to {theirs[-1]:.3f}.")
assert ours[-1] < 0.8 * ours[0] and (ours - theirs).norm() < 0.02 * theirs.norm()

figure, file = picture("losses")
axes = figure.subplots()
axes.plot(ours, label="devkit")
axes.plot(theirs, "--", label="torch")
axes.set(xlabel="Step", ylabel="Loss", yscale="log")
axes.legend()
figure.savefig(file)

weights, hidden, grid = new_parameters(), x.new_empty(ROWS, WIDTH), (WIDTH // 32, ROWS // 8)
report(
    {
        "devkit, a whole step": lambda: loss_of(with_devkit, weights),
        "torch, a whole step": lambda: loss_of(with_torch, weights),
        "plain Numba, one layer": lambda: dk.launch(
            plain_layer, grid, (32, 8), x, *weights[:3], hidden
        ),
    }
)
