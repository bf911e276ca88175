import copy
import io

import pytest

import devkit as dk

torch = pytest.importorskip("torch")
nn, DEVICE = torch.nn, "cuda" if dk.uses_gpu() else "cpu"
pytestmark = pytest.mark.slow


def model_of(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(10, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 10)
    )
    model[3].weight = model[0].weight
    return model.to(DEVICE, torch.bfloat16).requires_grad_(False)


def tokens():
    return torch.arange(6, device=DEVICE).view(2, 3)


@pytest.mark.parametrize("format, block", [("nvfp4", None), ("e4m3", (128, 128))])
def test_a_converted_model_computes_with_its_quantised_weights(format, block, capsys):
    plain, model = model_of(), dk.torch.convert(model_of(), format, block=block)
    assert "1/1" in capsys.readouterr().err
    assert [type(layer) for layer in model[1::2]] == [dk.torch.Linear, nn.Linear]
    plain[1].weight.copy_(model[1].weight.dequantize())
    torch.testing.assert_close(model(tokens()), plain(tokens()), rtol=0.02, atol=0.15)

    other, saved = dk.torch.convert(model_of(1), format, block=block, progress=False), io.BytesIO()
    torch.save(model.state_dict(), saved)
    other.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert torch.equal(copy.deepcopy(other).float().bfloat16()(tokens()), model(tokens()))
    with pytest.raises(RuntimeError, match="weight_e4m3"):
        dk.torch.convert(model_of(), block=(1, 128)).load_state_dict(model.state_dict())


@pytest.mark.parametrize("is_meta", [False, True])
def test_from_a_checkpoint(tmp_path, is_meta):
    source, path = dk.torch.convert(model_of(), "nvfp4"), tmp_path / "model.safetensors"
    tensors = {
        k: v for k, v in source.state_dict().items() if "weight_" not in k and k != "3.weight"
    }
    dk.mx.save_file(tensors | {"1.weight": source[1].weight}, path)
    model = model_of(1).to("meta") if is_meta else model_of(1)
    model[3].weight = model[0].weight
    dk.torch.convert(model, checkpoint=tmp_path).to(DEVICE).requires_grad_(False)
    assert torch.equal(model(tokens()), source(tokens()))
    for wrong, message in [
        ({"1.weight": source[1].weight[:8]}, "shape"),
        ({"x": source[1].weight}, "no linear"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.torch.convert(model := model_of(), checkpoint=wrong)
        assert type(model[1]) is nn.Linear


def test_skipped_and_shared_layers():
    layer = model_of()[1]
    model = nn.ModuleDict(
        {"a": layer, "b": nn.Sequential(layer), "head": nn.Sequential(model_of()[1])}
    )
    dk.torch.convert(model, "nvfp4", skip="he*")
    assert model.a is model.b[0] is not layer and type(model.head[0]) is nn.Linear
    assert isinstance(dk.torch.convert(layer, "nvfp4"), dk.torch.Linear)


@pytest.mark.gpu
def test_in_a_graph():
    model, ids = dk.torch.convert(model_of(), "nvfp4"), tokens()
    model(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(ids)
    ids += 1
    graph.replay()
    assert torch.equal(y, model(ids))


def test_only_a_module_converts():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not Tensor"):
        dk.torch.convert(torch.ones(64, 64))
