"""MXFP8 in torch: the peer, and the rule that results are checked against."""

import functools


def compiled(function, *args):
    import torch

    return functools.partial(torch.compile(function, dynamic=False), *args)


def torchao_mx(values, element=None):
    import torch
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    if values.shape[-1] % 32:  # torchao takes whole blocks only.
        values = torch.nn.functional.pad(values, (0, -values.shape[-1] % 32))
    element = element or torch.float8_e4m3fn
    scales, data = to_mx(values.contiguous(), element, 32, ScaleCalculationMode.RCEIL)
    return data, to_blocked(scales.view(len(values), -1))


def check_mx(q, values):
    """Bit for bit, against the rceil rule written in torch."""
    import torch

    pad = torch.nn.functional.pad
    values, q = values.movedim(q.axis, -1).float(), q.with_axis(-1)
    rows, columns = values.shape
    blocks = pad(values, (0, -columns % 32)).reshape(rows, -1, 32)
    mantissa, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True).double() / 448)
    exponent -= (mantissa == 0.5).int()
    codes = (blocks * torch.exp2(-exponent.float())).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = pad((exponent[..., 0] + 127).byte(), (0, -blocks.shape[1] % 4, 0, -rows % 128))
    tiles = scales.view(len(scales) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    assert torch.equal(q.scales, tiles.flatten())
    assert torch.equal(q.data.view(torch.uint8), codes.flatten(1)[:, :columns])
