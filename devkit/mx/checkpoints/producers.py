"""How each library names the tensors of a quantised weight."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..formats import block_shape
from .shards import Json, Tensor, parsed
from .weights import Parts, Weight, plain, quantized


class Naming(NamedTuple):
    """The endings of a weight's logical name and of its tensors, all after the same stem."""

    logical: str
    data: str
    scales: str
    outer: str = ""


_COMPRESSED = Naming("", "_packed", "_scale", "_global_scale")
_TORCHAO = Naming("weight", "_weight_qdata", "_weight_scale", "_weight_per_tensor_scale")
_DEEPSEEK = Naming("", "", "_scale_inv")
_NAMINGS = [
    Naming("", "_blocks", "_scales"),  # gpt-oss
    Naming("", ".blocks", ".scales"),  # gpt-oss, as it was first published
    _COMPRESSED,
    _TORCHAO,
    _DEEPSEEK,
    Naming("", "", "_scale", "_scale_2"),  # ModelOpt, and the FP8 of compressed-tensors
    Naming("", "", "_weight_scale", "_weight_scale_2"),  # ModelOpt's experts
]
_METHODS = "compressed-tensors", "fbgemm_fp8", "fp8", "modelopt", "mxfp4", "mxfp8", "torchao"
# The endings of tensors that only unsupported schemes have.
_FOREIGN = {
    "GPTQ or AWQ": r"qweight|qzeros|g_idx|pre_quant_scale|act_pre_scale",
    "bitsandbytes": r"weight\.absmax|quant_state\.bitsandbytes\w*|SCB",
    "zero points": r"weight_zero_point",
    "sparse storage": r"bitmask",
}
_TORCHAO_TYPES = "MXTensor", "NVFP4Tensor", "Float8Tensor"
_CODES = "U8", "I8", "I32", "F8_E4M3", "F8_E5M2"  # No weight of these means anything unscaled.


def _refuse_foreign(tensors: dict[str, Tensor], config: Json) -> None:
    method = str(config.get("quant_method") or "").lower()
    is_known = not method or method.startswith(_METHODS)
    for scheme, endings in _FOREIGN.items():
        pattern = re.compile(rf"(^|[._])({endings})$")
        if found := next((x for name, x in tensors.items() if pattern.search(name)), None):
            named = f" (the config says {method!r:.40})" * (not is_known)
            raise found.error(f"belongs to a scheme that devkit does not support: {scheme}{named}")
    if not is_known and (found := next((x for x in tensors.values() if x.code in _CODES), None)):
        raise found.error(f"is quantised by {method!r:.40}, which devkit does not support")


def _of_torchao(parts: Parts, text: str | None) -> Parts:
    """Add what torchao wrote about a weight in the file's metadata."""
    if text is None:
        raise parts.data.error("has no entry in the metadata, which says how its scales lie")
    described = parsed(text, f"{parts.data.file}: the metadata of {parts.data.name}")
    kind, fields = described.get("_type"), described.get("_data")
    if kind not in _TORCHAO_TYPES or not isinstance(fields, dict):
        raise parts.data.error(f"is torchao's {kind!r:.60}, which devkit does not support")
    names = described.get("_tensor_data_names")
    if "per_tensor_scale" in str(names) and not parts.outer:
        raise parts.data.error("has lost its tensor scale, _weight_per_tensor_scale")
    element = {"fp6_e2m3": "e2m3", "fp6_e3m2": "e3m2"}.get(str(fields.get("elem_dtype")))
    return replace(parts, is_tiled=bool(fields.get("is_swizzled_scales")), element=element)


def _parts(naming: Naming, stem: str, tensors: dict[str, Tensor], config: Json) -> Parts:
    data, scales = tensors[stem + naming.data], tensors[stem + naming.scales]
    outer = tensors.get(stem + naming.outer) if naming.outer else None
    if scales.code == "F8_E4M3" and naming.outer and not outer and naming is not _TORCHAO:
        raise data.error(f"has lost its tensor scale, {stem + naming.outer}")
    if naming.data.endswith("blocks") and len(data.shape) > 2:
        data = replace(data, shape=(*data.shape[:-2], data.shape[-2] * data.shape[-1]))
    block = None
    if naming is _DEEPSEEK:
        usual = None if scales.code == "U8" or not scales.shape else (128, 128)
        block = block_shape(config.get("weight_block_size", usual))
    return Parts(data, scales, outer, naming is _COMPRESSED, block=block)


def _matches(tensor: Tensor, tensors: dict[str, Tensor]) -> Iterator[tuple[Naming, str]]:
    """Yield the namings by which a tensor is the data of a quantised weight, with the stem."""
    for naming in _NAMINGS:
        stem = tensor.name.removesuffix(naming.data)
        if tensor.name.endswith(naming.data) and tensor.code in _CODES:
            if stem + naming.scales in tensors:
                yield naming, stem
            elif naming.data:
                raise tensor.error(f"has no scales, since there is no {stem + naming.scales}")


def weights_in(
    tensors: dict[str, Tensor], metadata: dict[str, str], config: Json
) -> dict[str, Weight]:
    """Join each quantised weight's tensors, and return the weights by their logical names.

    `config` is the `quantization_config` of the model, or empty.
    """
    _refuse_foreign(tensors, config)
    joined, used = {}, set()
    for tensor in tensors.values():
        if found := next(_matches(tensor, tensors), None):
            (naming, stem), parts = found, _parts(*found, tensors, config)
            if naming is _TORCHAO:
                parts = _of_torchao(parts, metadata.get(stem + naming.logical))
            joined[tensor.name] = stem + naming.logical, quantized(parts)
            used |= {x.name for x in (parts.scales, parts.outer) if x}
    weights: dict[str, Weight] = {}
    for tensor in (x for x in tensors.values() if x.name not in used):
        is_weight = tensor.name.endswith("weight") or tensor.code.startswith("F8")
        if tensor.name not in joined and is_weight and tensor.code in _CODES:
            raise tensor.error(f"is {tensor.code}, and the checkpoint has no scales for it")
        name, weight = joined.get(tensor.name) or (tensor.name, plain(tensor))
        if weights.setdefault(name, weight) is not weight:
            raise tensor.error(f"gives the weight {name}, and so does another tensor")
    return weights
