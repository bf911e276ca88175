"""Small checkpoints in each producer's layout, written here."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit.__main__ import main
from devkit.mx.checkpoints.shards import _DTYPES

from .oracle import tiled
from .test_views import random_array, values_of

E4M3, E8M0, F32 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, np.float32
SHAPE = 130, 160
MX4, MX8, NV4 = (random_array(name, shape=SHAPE) for name in ("e2m1", "e4m3", "nvfp4"))
FP8 = random_array("e4m3", (128, 128), SHAPE)
T, NV_SCALES = NV4.tensor_scale.reshape(()), NV4.scales.view(E4M3)
SWIZZLED = '{"_type": "%s", "_data": {"is_swizzled_scales": true}}'
CODES = FP8.data.view(E4M3)
PRODUCERS = {
    "gpt-oss": (
        MX4,
        {"w.weight_blocks": MX4.data.reshape(130, 5, 16), "w.weight_scales": MX4.scales},
    ),
    "compressed MXFP8": (MX8, {"w.weight": MX8.data.view(E4M3), "w.weight_scale": MX8.scales}),
    "compressed NVFP4": (
        NV4,
        {
            "w.weight_packed": NV4.data,
            "w.weight_scale": NV_SCALES,
            "w.weight_global_scale": np.reciprocal(T),
        },
    ),
    "ModelOpt": (NV4, {"w.weight": NV4.data, "w.weight_scale": NV_SCALES, "w.weight_scale_2": T}),
    "DeepSeek": (FP8, {"w.weight": CODES, "w.weight_scale_inv": FP8.scales}),
    "torchao MX": (
        MX8,
        {"w._weight_qdata": MX8.data.view(E4M3), "w._weight_scale": tiled(MX8.scales).view(E8M0)},
    ),
    "torchao NVFP4": (
        NV4,
        {
            "w._weight_qdata": NV4.data,
            "w._weight_scale": tiled(NV4.scales).view(E4M3).reshape(64, -1),
            "w._weight_per_tensor_scale": T,
        },
    ),
}


def write(path, tensors, metadata=None):
    header, body = {"__metadata__": metadata or {"w.weight": SWIZZLED % "MXTensor"}}, b""
    for name, value in tensors.items():
        code = next(code for code, dtype in _DTYPES.items() if dtype == value.dtype)
        ends = [len(body), len(body := body + value.tobytes())]
        header[name] = {"dtype": code, "shape": value.shape, "data_offsets": ends}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return path


def write_shards(folder, tensors, encoding="utf-8"):
    """Each tensor gets a shard of its own."""
    files = {
        name: f"m-{i:05}-of-{len(tensors):05}.safetensors" for i, name in enumerate(tensors, 1)
    }
    for name, file in files.items():
        write(folder / file, {name: tensors[name]})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}), encoding)
    return index


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_folder_an_index_and_a_file_open_alike(tmp_path, producer):
    q, tensors = PRODUCERS[producer]
    tensors = tensors | {"norm.weight": np.arange(3).astype(ml_dtypes.bfloat16)}
    index = write_shards(tmp_path, tensors, "utf-8-sig")
    for path in tmp_path, str(index), write(tmp_path / "one.safetensors", tensors):
        weights = dk.mx.load_checkpoint(path)
        assert list(weights) == ["w.weight", "norm.weight"]
        assert_allclose(values_of(weights["w.weight"]), values_of(q), rtol=1e-6)
        assert weights["norm.weight"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("shape", [(130, 1), ()])
def test_fp8_with_a_scale_for_each_row_or_for_all(rng, tmp_path, shape):
    scales = np.asarray(rng.random(shape), np.float16)
    path = write(tmp_path / "a.safetensors", {"w.weight": CODES, "w.weight_scale": scales})
    assert_array_equal(
        values_of(dk.mx.load_checkpoint(path)["w.weight"]), CODES.astype(float) * scales
    )


@pytest.mark.parametrize("producer", PRODUCERS)
def test_no_weight_comes_without_its_scales_or_with_the_wrong_ones(tmp_path, producer):
    tensors, path = PRODUCERS[producer][1], tmp_path / "a.safetensors"
    data, scales, *outer = tensors
    described = json.loads(SWIZZLED % "NVFP4Tensor") | {"_tensor_data_names": outer}
    metadata = {"w.weight": json.dumps(described)}
    for lost in scales, *outer:
        write(path, {name: x for name, x in tensors.items() if name != lost}, metadata)
        with pytest.raises(ValueError, match=f"a.safetensors: the tensor {data} .*scale"):
            dk.mx.load_checkpoint(path)
    write(path, tensors | {scales: tensors[scales][1:]})
    with pytest.raises(ValueError, match=f"a.safetensors: the tensor {scales} has shape"):
        dk.mx.load_checkpoint(path)


@pytest.mark.parametrize(
    "tensors, method, message",
    [
        ({"w.qweight": np.zeros((2, 2), np.int32)}, "awq", "w.qweight .*GPTQ or AWQ.*'awq'"),
        ({"w.weight": MX4.data}, "hqq", "w.weight is quantised by 'hqq'"),
        (
            {"w.weight_packed": np.zeros((2, 2), np.int32), "w.weight_scale": np.ones((2, 1), F32)},
            "compressed-tensors",
            "I32 with F32 scales",
        ),
        (PRODUCERS["ModelOpt"][1] | {"w.pre_quant_scale": T}, "modelopt", "AWQ"),
    ],
)
def test_other_schemes_are_named(tmp_path, tensors, method, message):
    write(tmp_path / "model.safetensors", tensors)
    config = {"quantization_config": {"quant_method": method}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"model.safetensors: the tensor .*{message}"):
        dk.mx.load_checkpoint(tmp_path)


def test_a_truncated_or_missing_shard(tmp_path):
    index = write_shards(tmp_path, PRODUCERS["DeepSeek"][1])
    weights, last = dk.mx.load_checkpoint(tmp_path), max(tmp_path.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    for use in (lambda: weights["w.weight"], lambda: dk.mx.load_checkpoint(tmp_path)):
        with pytest.raises(
            ValueError, match=f"{last.name}: the tensor w.weight_scale_inv .*truncated"
        ):
            use()
    last.unlink()
    with pytest.raises(FileNotFoundError, match=f"{last.name} is missing.*w.weight_scale_inv"):
        dk.mx.load_checkpoint(tmp_path)
    index.unlink()
    with pytest.raises(FileNotFoundError, match=f"{last.name} is missing"):
        dk.mx.load_checkpoint(tmp_path)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_index_stays_in_its_folder(tmp_path, is_absolute):
    outside = write(tmp_path / "a.safetensors", {"x": T})
    (folder := tmp_path / "model").mkdir()
    place = str(outside) if is_absolute else "../a.safetensors"
    (folder / "m.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": place}}))
    with pytest.raises(ValueError, match="outside its folder"):
        dk.mx.load_checkpoint(folder)


def test_a_pickle_is_refused(tmp_path):
    (path := tmp_path / "pytorch_model.bin").write_bytes(b"PK\x03\x04" + bytes(range(60)))
    for given in tmp_path, path:
        with pytest.raises((ValueError, FileNotFoundError), match="nothing is unpickled"):
            dk.mx.load_checkpoint(given)


def test_memory_grows_only_by_what_is_asked_for(tmp_path):
    path = write(tmp_path / "a.safetensors", {"large": np.zeros(1 << 22, F32), "small": T})
    tracemalloc.start()
    weights = dk.mx.load_checkpoint(path)
    assert "large" in weights and weights["small"] == T
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_new_formats_make_version_3_and_open_both_ways(tmp_path, device):
    path, saved = tmp_path / "a.safetensors", {"a": NV4.T, "b": FP8, "c": MX4[:3]}
    dk.mx.save_file(saved | {"d": np.ones(2, np.complex64)}, path)
    assert b'\\"version\\": 3' in path.read_bytes()
    for found in dk.mx.load_file(path, device), dk.mx.load_checkpoint(path, device):
        assert list(found) == [*"abcd"] and found["d"].dtype == np.complex64
        for name, q in saved.items():
            values = found[name].dequantize().copy_to_host() if device else values_of(found[name])
            assert_allclose(values, values_of(q), rtol=1e-6)


def test_version_3_as_it_was_first_written(tmp_path):
    entry = {"format": "nvfp4", "layout": "rows", "axis": -1, "length": 2}
    entry |= {"block_rows": 1, "block_length": 16}
    tensors = {"q.data": np.uint8([0xB2]), "q.scales": np.uint8([0x40]), "q.tensor_scale": F32([3])}
    metadata = {"devkit.mx": json.dumps({"version": 3, "arrays": {"q": entry}})}
    q = dk.mx.load_file(write(tmp_path / "a.safetensors", tensors, metadata))["q"]
    assert values_of(q).tolist() == [6, -9]


def test_inspect(tmp_path, monkeypatch, capsys):
    path = write(tmp_path / "a.safetensors", PRODUCERS["ModelOpt"][1])
    monkeypatch.setattr("sys.argv", ["devkit", "inspect", str(path)])
    main()
    assert "w.weight 130 x 160 nvfp4 11,704" in " ".join(capsys.readouterr().out.split())
    path.unlink()
    with pytest.raises(SystemExit):
        main()
    assert "a.safetensors" in capsys.readouterr().err
