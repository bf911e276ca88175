"""Replacing the linear layers of a model."""

import collections
import fnmatch
import functools
import os
from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

import numpy as np
import torch
from tqdm.auto import tqdm

from ..mx.array import MXArray
from ..mx.checkpoints.mapping import Checkpoint, load_checkpoint
from ..mx.formats import BlockShape, DType, FormatName, LibraryArray
from ..mx.quantize import quantize
from ..runtime.arrays import derives_from, require
from ..runtime.arrays.results import to_host
from ..runtime.arrays.tensors import to_torch_dtype
from .linear import Linear

Model = TypeVar("Model", bound=torch.nn.Module)
Weights = Mapping[str, LibraryArray]


def _matrix_of(layer: torch.nn.Module) -> torch.Tensor | None:
    """Return a linear layer's weight as (N, K). A subclass may do more, so it does not count."""
    if type(layer) is torch.nn.Linear:
        return layer.weight.detach()
    is_gpt2s = derives_from(type(layer), "transformers.pytorch_utils", "Conv1D")
    return layer.get_parameter("weight").detach().T if is_gpt2s else None


def _layers(model: torch.nn.Module, skip: list[str]) -> dict[torch.nn.Module, list[str]]:
    """Return each linear layer that is not skipped, with all its names."""
    layers = collections.defaultdict(list)
    for name, layer in model.named_modules(remove_duplicate=False):
        is_skipped = any(fnmatch.fnmatchcase(f".{name}.", f"*.{part}.*") for part in skip)
        if _matrix_of(layer) is not None and not is_skipped:
            layers[layer].append(name)
    return layers


def _stored(weights: Weights, names: list[str], layer: torch.nn.Module) -> Linear | None:
    """Return the layer with the checkpoint's weight and bias, if that weight is quantised."""
    name = next((name for name in names if f"{name}.weight" in weights), None)
    if name is None or not isinstance(q := weights[f"{name}.weight"], MXArray):
        return None
    matrix, bias = _matrix_of(layer), layer._parameters["bias"]
    assert matrix is not None
    if q.shape != matrix.shape:
        raise ValueError(
            f"{name}.weight has shape {q.shape}, and the model's {tuple(matrix.shape)}"
        )
    if f"{name}.bias" in weights:
        bias = _tensor_of(weights[f"{name}.bias"]).to(matrix.dtype)
    made = Linear(q, bias)
    return made if matrix.is_meta else made.to(matrix.device)


def _tensor_of(array: LibraryArray) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    host = to_host(require("a weight", array))
    stored = torch.from_numpy(host.reshape(-1).view(np.uint8).copy())
    return stored.view(to_torch_dtype(host.dtype)).view(host.shape)


def _load_the_rest(model: torch.nn.Module, weights: Weights) -> None:
    """Give the model the checkpoint's plain tensors. Tied parameters stay tied."""
    converted = {id(x) for m in model.modules() if isinstance(m, Linear) for x in m.parameters()}
    for name, own in model.state_dict(keep_vars=True).items():
        if name in weights and id(own) not in converted:
            found = weights[name]
            tensor = _tensor_of(found).to("cpu" if own.is_meta else own.device, own.dtype)
            is_parameter = isinstance(own, torch.nn.Parameter)
            fresh = torch.nn.Parameter(tensor, own.requires_grad) if is_parameter else tensor
            if own.is_meta:
                torch.utils.swap_tensors(own, fresh)
            else:
                own.detach().copy_(tensor)


def _check_fit(model: torch.nn.Module, weights: Weights, replaced: set[str]) -> None:
    """Refuse a checkpoint that the model cannot take whole, before anything is changed."""
    own = model.state_dict(keep_vars=True)
    for name in (name for name in weights if name not in replaced):
        shape, is_quantized = _outline(weights, name)
        if is_quantized:
            raise ValueError(f"{name} is quantised, and the model has no linear layer to take it")
        if name in own and shape != own[name].shape:
            raise ValueError(f"{name} has shape {shape}, and the model's {tuple(own[name].shape)}")


def _outline(weights: Weights, name: str) -> tuple[tuple[int, ...], bool]:
    """Return a weight's shape and whether it is quantised, without reading it from a file."""
    if isinstance(weights, Checkpoint):
        return weights._weights[name].shape, weights._weights[name].is_quantized
    return tuple(weights[name].shape), isinstance(weights[name], MXArray)


def _stop_fused_encoders(model: torch.nn.Module) -> None:
    """torch's encoders have a fused path, which would read their layers' weights as tensors."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def _replaced(model: Model, names: list[str], old: torch.nn.Module, new: Linear) -> Model:
    new.train(old.training)
    for name in filter(None, names):
        parent, _, own = name.rpartition(".")
        setattr(model.get_submodule(parent), own, new)
    return cast(Model, new) if model is old else model


def convert(
    model: Model,
    format: FormatName | None = None,
    *,
    block: BlockShape | None = None,
    checkpoint: "str | os.PathLike[str] | Weights | None" = None,
    skip: str | Iterable[str] = (),
    progress: bool = True,
) -> Model:
    """Replace a model's linear layers with `Linear`s on quantised weights, in place.

    Those are the layers of the exact type `torch.nn.Linear`, and GPT-2's `Conv1D`. One whose weight
    is tied to an embedding stays as it is, since quantising it would only add memory.

    Args:
        model: The model. With a checkpoint, its parameters may be on the meta device.
        format: The format, as for `dk.mx.quantize`. The default is "e4m3".
        block: The block, as for `dk.mx.quantize`.
        checkpoint: A path for `dk.mx.load_checkpoint`, or what that returned. The layers whose
            weights it has quantised take those, and the model also gets its plain tensors.
        skip: Names of modules to leave alone with all they hold, such as "lm_head" or "layers.0".
            They may have wildcards.
        progress: Whether to show a progress bar.

    Returns:
        The model, or the new layer if the model is itself a linear layer.

    Raises:
        TypeError: `model` is no module.
        ValueError: An option is unknown, a format comes with a checkpoint, or the checkpoint does
            not fit the model. The model is then unchanged.

    Example:
        model = devkit.torch.convert(torch.nn.Sequential(torch.nn.Linear(64, 64)), "nvfp4")
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    dtype = DType(format or "e4m3", block=block)
    layers = _layers(model, [skip] if isinstance(skip, str) else list(skip))
    bar = functools.partial(tqdm, desc="Converting", unit="layer", disable=not progress)
    if checkpoint is None:
        _stop_fused_encoders(model)
        tied = {
            id(x) for m in model.modules() if _matrix_of(m) is None for x in m.parameters(False)
        }
        for layer in bar([x for x in layers if id(x.weight) not in tied]):
            matrix = _matrix_of(layer).contiguous()  # type: ignore[union-attr]
            made = Linear(quantize(matrix, dtype.format, block=dtype.block), layer.bias)
            model = _replaced(model, layers[layer], layer, made)
        return model
    if format or block:
        raise ValueError("a checkpoint has its own formats, so give no format or block with it")
    weights = checkpoint if isinstance(checkpoint, Mapping) else load_checkpoint(checkpoint)
    fresh = {
        layer: found for layer in bar(layers) if (found := _stored(weights, layers[layer], layer))
    }
    _check_fit(model, weights, {f"{name}.weight" for layer in fresh for name in layers[layer]})
    for layer, made in fresh.items():
        model = _replaced(model, layers[layer], layer, made)
    _stop_fused_encoders(model)
    _load_the_rest(model, weights)
    return model
