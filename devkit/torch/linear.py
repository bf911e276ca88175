"""A linear layer whose weight is an `MXArray`."""

import torch

from ..epilogs.bias import bias as add_bias
from ..gemm.matmul import matmul
from ..mx.array import MXArray
from ..mx.exchange import in_torch
from ..mx.formats import BlockShape, FormatName
from ..mx.quantize import quantize
from ..runtime.arrays import ArrayLike


def _as_bytes(part: ArrayLike) -> torch.Tensor:
    """`module.half()` would convert a buffer of floats, and leaves bytes as they are."""
    return torch.atleast_1d(in_torch(part)).detach().contiguous().view(torch.uint8)


class Linear(torch.nn.Module):
    """Computes `x @ weight.T + bias`, as `torch.nn.Linear` does, from a quantised weight.

    The weight's arrays are buffers of bytes. The one with the codes is named after the format, so
    that a `state_dict` of another format is refused.

    Args:
        weight: An `MXArray` of shape (out_features, in_features), blocked along its last axis.
        bias: A tensor with a term for each output.

    Raises:
        TypeError: `weight` is no `MXArray`.
        ValueError: A shape, or the blocked axis, does not fit.

    Example:
        layer = Linear(dk.mx.quantize(torch.randn(64, 128), "nvfp4"))
    """

    def __init__(self, weight: MXArray, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, MXArray):
            raise TypeError(f"weight must be an MXArray, not {type(weight).__name__}")
        if weight.ndim != 2 or weight.axis != -1:
            raise ValueError(
                f"weight must be a matrix that is blocked along its rows, not {weight}"
            )
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, and weight {weight.shape}")
        weight = weight.with_layout("rows")
        self._fields, self._format = tuple(weight._fields), str(weight._scheme)
        self._names = f"weight_{self._format}", "weight_scales", "weight_tensor_scale"
        for name, part in zip(self._names, weight._parts[1:], strict=True):
            self.register_buffer(name, None if part is None else _as_bytes(part))
        is_wrapped = bias is None or isinstance(bias, torch.nn.Parameter)
        self.register_parameter("bias", bias if is_wrapped else torch.nn.Parameter(bias))  # type: ignore[arg-type]

    @classmethod
    def from_float(
        cls, layer: torch.nn.Linear, format: FormatName = "e4m3", block: BlockShape | None = None
    ) -> "Linear":
        """Return a layer with the same bias, and the weight as `dk.mx.quantize` makes it."""
        return cls(quantize(layer.weight.detach().contiguous(), format, block=block), layer.bias)

    def _array(self, is_transposed: bool) -> MXArray:
        data, scales, outer = (self._buffers[name] for name in self._names)
        assert data is not None and scales is not None
        scales = scales.view(torch.float32) if self._fields[-1] else scales
        outer = None if outer is None else outer.view(torch.float32)
        if is_transposed:
            return MXArray._of_checked(
                data.T, scales.T, *self._fields[:2], -2, *self._fields[3:], outer
            )
        return MXArray._of_checked(data, scales, *self._fields, outer)

    @property
    def weight(self) -> MXArray:
        """The weight, on the memory of the buffers."""
        return self._array(False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(x.shape)}, and needs {self.in_features} columns")
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        stages = None if self.bias is None else add_bias(self.bias)
        y = matmul(x.reshape(-1, self.in_features), self._array(True), stages)
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self._format}"
        )
