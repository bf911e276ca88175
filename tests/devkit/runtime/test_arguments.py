"""A call reads its arguments as they are now, takes the ordinary ones, and announces its writes."""

from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.devkit.epilogs.test_chain import keep, run, times

from .test_launch import add, put


@pytest.fixture
def torch(torch):
    """New tensors go on the GPU where there is one."""
    with torch.device("cuda" if dk.uses_gpu() else "cpu"):
        yield torch


def test_an_epilog_follows_its_arrays_through_changes_in_place(torch):
    x, b, factor = torch.ones(4, 4), torch.ones(4).half(), torch.full((1,), 2.0)
    epilog = dk.bias(b) | dk.stages.scale(factor)
    for new_b, new_factor in [
        (b.data, factor.data),
        (torch.arange(4.0), torch.arange(4.0)),
        (torch.arange(8.0).double()[::2], torch.ones(4, 1) * 3),
        (torch.ones(4).half(), torch.tensor(5.0)),
    ]:
        b.data, factor.data = new_b, new_factor
        for _ in range(3):
            assert torch.equal(dk.apply(x, epilog), ((x + b) * factor).float())
    b.resize_(3)
    with pytest.raises(ValueError, match="the bias has 3 elements"):
        dk.apply(x, epilog)


def test_whatever_holds_an_array_checks_it_again(torch):
    x, largest, whole = torch.ones(4, 64), torch.zeros(1), torch.zeros(8, 64)
    amax, q, lanes = dk.stages.amax(largest), dk.mx.quantize(x), dk.view(whole, dk.float32x4)
    tiles, diagonals = dk.tile.TensorMap(whole, 8), dk.sparse.DIA(x.clone(), [0, 1, 2, 3], (4, 4))
    ignore = cuda.jit(lambda value: None)
    largest.data, q.scales.data, diagonals.data.data = largest.half(), q.scales[:2], x[:3]
    whole.data = whole[:, 1:61]
    for message, call in {
        "amax must have dtype float32": lambda: dk.apply(x, amax),
        r"scales has shape \(2, 2\)": q.dequantize,
        "aligned to 16 bytes": lambda: dk.launch(ignore, 1, 1, lanes),
        "a TensorMap needs": lambda: dk.launch(ignore, 1, 1, tiles),
        "data has 3 diagonals": lambda: dk.sparse.matmul(diagonals, x),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_an_array_that_serves_as_an_option_is_read_at_each_call(torch):
    x, eps = torch.ones(2, 8), torch.tensor(0.0, device="cpu")
    for value in (0, 0, 0, 3):
        assert dk.rms_norm(x, eps=eps.fill_(value))[0, 0] == (1 + value) ** -0.5


def test_a_launch_announces_just_the_tensors_that_it_writes(torch):
    def changed(call, *tensors):
        for _ in range(3):
            before = [tensor._version for tensor in tensors]
            call()
            yield [tensor._version > n for tensor, n in zip(tensors, before, strict=True)]

    @cuda.jit
    def count(x, bins):
        cuda.atomic.add(bins, int(x[cuda.grid(1)]), 1)

    x, y, out, side = (torch.ones(1, 4) for _ in range(4))
    calls = {
        lambda: dk.launch(add, 1, 4, x[0], y[0], out[0]): [False, False, True, False],
        lambda: dk.launch(count, 1, 4, x[0], side[0]): [False, False, False, True],
        lambda: dk.launch(run, 1, 1, x, out, times(y) | keep(side)): [False, False, True, True],
    }
    for call, expected in calls.items():
        assert list(changed(call, x, y, out, side)) == [expected] * 3
    with torch.inference_mode():
        x = torch.full((4,), -1.0)
        assert not any(dk.apply(x, dk.relu, out=x).any() for _ in range(3))


def test_tensors_with_no_memory_are_refused_by_name(torch):
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)

    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(8)
    real, freed = torch.ones(8), torch.ones(8)
    freed.untyped_storage().resize_(0)
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (8,), device=real.device)
    for _ in range(3):
        dk.apply(real, dk.bias(real))
    for tensor in (fake, wrapper, freed):
        for call in (lambda t: dk.apply(real, dk.bias(t)), lambda t: dk.launch(put, 1, 1, t, 1)):
            with pytest.raises(TypeError, match=f"this {type(tensor).__name__} has no memory"):
                call(tensor)
    with pytest.raises(TypeError, match="has no memory"):
        torch.vmap(lambda row: dk.apply(row, dk.relu))(torch.ones(2, 8))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_on_read_only_memory_is_never_written(torch, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4, dtype=np.float32))
    locked = torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="r"))
    out = torch.zeros(4, device="cpu")
    dk.launch(add, 1, 4, locked, locked, out)
    assert dk.apply(out, dk.bias(locked) | dk.stages.scale(locked[1:2])).tolist() == [0, 3, 6, 9]
    with pytest.raises(ValueError, match="out is written to, but its tensor lies on read-only"):
        dk.apply(out, dk.relu, out=locked)
    with pytest.raises(ValueError, match="read-only memory"):
        dk.launch(add, 1, 4, out, out, locked)


def test_lazily_conjugated_and_negated_tensors(torch):
    z = torch.tensor([[1 + 2j, 3 - 1j]])
    out = torch.zeros_like(z)
    for _ in range(3):
        assert torch.equal(dk.apply(z, times(z)), z * z)
        assert torch.equal(dk.apply(z, times(z.conj())), z * z.conj())
        assert dk.apply(z.conj().imag, dk.identity).tolist() == [[-2, 1]]
        dk.apply(z, dk.identity, out=out.zero_().conj())
        assert torch.equal(out, z.conj())
    dk.launch(put, 1, 1, out[0].conj(), 5j)
    assert out[0, 0] == -5j


class OnlyDLPack:
    def __init__(self, array, is_old=False):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = (
            (lambda stream=None: array.__dlpack__(stream=stream)) if is_old else array.__dlpack__
        )


def on_host(array):
    return array.copy_to_host() if hasattr(array, "copy_to_host") else array


@pytest.mark.parametrize("is_old", [False, True])
def test_arrays_known_only_through_dlpack(torch, is_old):
    x, out = torch.arange(-8.0, 120).bfloat16().view(2, 64)[:, ::2], torch.zeros(2, 32)
    expected = x.float().relu().cpu().numpy()
    for _ in range(3):
        result = dk.apply(OnlyDLPack(x, is_old), dk.relu | dk.stages.save(OnlyDLPack(out, is_old)))
        assert result.dtype == bfloat16
        assert_array_equal(on_host(result), expected)
    assert_array_equal(out.cpu(), expected)
    q = dk.mx.quantize(x.relu().clamp(0, 8))
    foreign = dk.mx.MXArray(OnlyDLPack(q.data.view(torch.uint8)), OnlyDLPack(q.scales))
    assert_array_equal(on_host(foreign.T.dequantize()), expected.clip(0, 8).T)


@pytest.mark.gpu
def test_jax_arrays(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    for dtype in (jnp.bfloat16, jnp.float32):
        x = jnp.arange(-2, 2, dtype=dtype)
        assert dk.apply(x, dk.bias(x) | dk.relu).copy_to_host().tolist() == [0, 0, 0, 2]


def test_a_kernels_extensions_convert_its_arguments():
    class Boxed:
        _numba_type_ = cuda.float32[::1]

    def unbox(numba_type, value, stream, retr):
        if isinstance(value, Boxed):
            retr.append(lambda: done.append(value.array.tolist()))
        return numba_type, getattr(value, "array", value)

    @cuda.jit(extensions=[SimpleNamespace(prepare_args=unbox)])
    def fill(pair):
        pair[0][0] = pair[1]

    box, done = Boxed(), []
    for value in (1, 2, 3):
        box.array = np.zeros(1, np.float32)
        dk.launch(fill, 1, 1, (box, value))
    assert done == [[1], [2], [3]]


def test_numbers_as_people_spell_them():
    x, half = np.ones((4, 32), np.float32), np.array(0.5, np.float32)
    assert_array_equal(dk.matmul(x, x.T, a_scale=half, b_scale=np.float64(3)), 48)
    assert_array_equal(dk.apply(x, dk.stages.scale(half) | dk.stages.save(x.copy(), half)), 0.5)
    assert_array_equal(dk.apply(x, dk.bias(x[:, 0], np.int8(0))), 2)
    assert dk.mx.quantize(x, axis=np.uint8(0)).axis == -2
    assert type(dk.mx.zeros_like(x, axis=np.int64(1)).with_axis(np.int32(0)).axis) is int
    tiny, eps = x * 1e-3, np.finfo(np.float32).eps
    assert_allclose(dk.rms_norm(tiny, eps=None), tiny / np.sqrt(tiny**2 + eps), rtol=1e-6)


@pytest.mark.parametrize(
    "a, b, c",
    [
        ((3, 4, 8), (8,), (4,)),
        ((3, 4, 8), (8,), (3, 1)),
        ((2, 4, 4, 8), (8,), (4, 1)),
        ((8,), (2, 3, 8, 5), (3, 5)),
        ((8,), (8,), ()),
    ],
)
def test_c_broadcasts_against_the_result_that_the_caller_sees(rng, a, b, c):
    a, b, c = (np.asarray(rng.integers(-9, 9, shape), np.float32) for shape in (a, b, c))
    assert_array_equal(dk.matmul(a, b, c=c), a @ b + c)


def test_the_devices_that_a_file_loads_to(tmp_path, torch):
    dk.mx.save_file({"x": dk.mx.quantize(np.ones(32, np.float32))}, path := tmp_path / "x")
    for device in (None, "cpu", torch.device("cpu")):
        assert type(dk.mx.load_file(path, device)["x"].data) is np.ndarray
    for device in (0, np.int64(0), "cuda", "cuda:0", torch.device("cuda", 0)) * dk.uses_gpu():
        assert cuda.is_cuda_array(dk.mx.load_file(path, device)["x"].data)
    for device, message in (("tpu", "device must be"), (99, "no such GPU"), (-1, "no such GPU")):
        with pytest.raises(ValueError, match=message):
            dk.mx.load_file(path, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, rows", [("bfloat16", 1), ("float16", 40), ("float32", 1)])
def test_k_of_more_than_32_bits(torch, dtype, rows):
    line = torch.zeros(2**31 + 128, dtype=getattr(torch, dtype))
    line[[0, 2**31 - 1, 2**31, -1]] = torch.arange(1.0, 5).to(line.dtype)
    assert dk.matmul(line.expand(rows, -1), line).tolist() == [30] * rows
