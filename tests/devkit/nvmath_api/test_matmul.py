import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit import nvmath_api as api
from devkit.nvmath_api import CudaDataType, MatmulEpilog, matmul
from devkit.nvmath_api.options import parse_memory_limit
from tests.devkit.epilogs.test_stages import FORWARD
from tests.devkit.gemm.test_kernels import exact, small


@pytest.mark.parametrize("epilog", MatmulEpilog, ids=lambda epilog: epilog.name)
def test_every_epilog_on_a_ragged_batch(rng, epilog):
    a, b, bias = (small(rng, s, np.float32) / 2 for s in [(2, 13, 9), (9, 10), (13,)])
    name, z, inputs, expected = epilog.name, a @ b, {}, {}
    if name.endswith("BIAS"):
        z, inputs["bias"] = z + bias[:, None], bias
    if "RELU_AUX" in name:
        expected["relu_aux"] = np.pad(np.packbits(z >= 0, 1, "little"), [(0, 0), (0, 14), (0, 0)])
    if "GELU_AUX" in name:
        expected["gelu_aux"] = np.pad(z, [(0, 0), (0, 3), (0, 0)])
    earlier = small(rng, (2, 16, 10), np.float64)
    if name.startswith("DRELU"):
        inputs["relu_aux"], z = np.packbits(earlier > 0, 1, "little"), z * (earlier[:, :13] > 0)
    elif name.startswith("DGELU"):
        slope = (FORWARD["gelu_tanh"](earlier + 1e-6) - FORWARD["gelu_tanh"](earlier - 1e-6)) / 2e-6
        inputs["gelu_aux"], z = earlier.astype(np.float32), z * slope[:, :13]
    elif "ELU" in name:
        z = np.maximum(z, 0) if "RELU" in name else FORWARD["gelu_tanh"](z)
    if "BGRAD" in name:
        sums = {"BGRADA": a.sum(2), "BGRADB": np.tile(b.sum(0), (2, 1))}.get(name, z.sum(2))
        expected[name.lower()] = sums[..., None]
    returned = matmul(a, b, epilog=epilog, epilog_inputs=inputs)
    result, outputs = returned if expected else (returned, {})
    assert outputs.keys() == expected.keys()
    for given, wanted in [(result, z), *((outputs[key], expected[key]) for key in expected)]:
        assert given.shape == wanted.shape
        assert_allclose(given, wanted, atol=1e-4)


def test_fp8_scales_and_amaxes(rng):
    a, b, c = (small(rng, shape, float8_e4m3fn) for shape in [(16, 32), (32, 24), (16, 24)])
    z = 3 * 0.5 * 0.25 * exact(a) @ exact(b) + 2 * 4 * exact(c)
    result, outputs = matmul(
        a,
        b,
        c,
        alpha=3,
        beta=2,
        epilog=MatmulEpilog.GELU_AUX,
        epilog_inputs={"aux_quantization_scale": 8},
        quantization_scales=api.MatmulQuantizationScales(
            0.5, np.float32([0.25]), 4, np.float32([2])
        ),
        options={"result_amax": True},
        preferences={"epilog": {"aux_type": CudaDataType.CUDA_R_8F_E4M3, "aux_amax": True}},
    )
    assert result.dtype == outputs["gelu_aux"].dtype == float8_e4m3fn
    assert_allclose(exact(result), 2 * FORWARD["gelu_tanh"](z), rtol=2**-4, atol=2**-9)
    assert_array_equal(outputs["gelu_aux"], (8 * z).astype(float8_e4m3fn))
    assert (outputs["gelu_aux_amax"], outputs["result_amax"]) == (abs(z).max(), z.max())


@pytest.mark.parametrize("epilog", [None, MatmulEpilog.RELU])
def test_block_scaling_returns_the_results_scales(rng, epilog):
    a = dk.mx.quantize(small(rng, (128, 128)) * 64, layout="tiled")
    b = dk.mx.quantize(small(rng, (128, 128)), layout="tiled", axis=0)
    scales, z = {"a": a.scales, "b": b.scales}, exact(a) @ exact(b)
    result, outputs = matmul(
        a.data, b.data, epilog=epilog, quantization_scales=scales, options={"block_scaling": True}
    )
    values = dk.mx.apply_mxfp8_scale(result, outputs["d_out_scale"])
    assert_allclose(values, np.maximum(z, 0) if epilog else z, rtol=2**-4)


def test_vectors_conjugates_and_a_wider_compute_type(rng):
    a, x = small(rng, (5, 7), np.complex64) * (1 + 1j), small(rng, 7, np.complex64)
    qualifiers = np.zeros(3, api.matrix_qualifiers_dtype)
    qualifiers["is_conjugate"][0] = True
    assert_array_equal(matmul(a, x, qualifiers=qualifiers), a.conj() @ x)
    row, wide = np.float32([2**24, 1, -(2**24)]), {"compute_type": api.ComputeType.COMPUTE_64F}
    assert matmul(row, np.ones(3, np.float32), options=wide) == 1


A, NARROW = np.ones((4, 4), np.float16), np.ones((4, 4), float8_e4m3fn)
BLOCKS = {"options": {"block_scaling": True}}


@pytest.mark.parametrize(
    "args, options, message",
    [
        ((A, A[1:]), {}, "a has shape"),
        ((A, A.astype(bfloat16)), {}, "b has dtype bfloat16"),
        ((A, A, A), {}, "c needs a beta"),
        ((A, A), {"epilog": MatmulEpilog.RELU_BIAS}, "needs 'bias'"),
        ((A, A), {"epilog": MatmulEpilog.DGELU}, "needs 'gelu_aux'"),
        ((A, A), {"epilog": 2, "epilog_inputs": {"bias": A[0]}}, "takes no 'bias'"),
        ((A, A), {"epilog": 2, "epilog_inputs": {"gain": A[0]}}, "takes no 'gain'"),
        ((A, A), {"epilog": 136, "epilog_inputs": {"relu_aux": A}}, "relu_aux must hold uint8"),
        (
            (A, A),
            {"epilog": 130, "preferences": {"epilog": {"aux_amax": True}}},
            "for the GELU_AUX",
        ),
        ((A, A, A[0]), {"beta": 1}, "c needs at least two axes"),
        ((A, A, A[1:]), {"beta": 1}, "c has shape"),
        ((A.astype(int), A.astype(int)), {}, "a must hold floats"),
        ((A, A), {"options": {"device_id": -1}}, "no such device"),
        ((A, A), {"stream": "mine"}, "stream must be"),
        ((A, A), {"epilog": 4, "epilog_inputs": {"bias": A}}, "bias has shape"),
        ((A, A), {"epilog": 192, "epilog_inputs": {"gelu_aux": A[1:]}}, "gelu_aux has shape"),
        ((A, A), {"epilog": 3}, "MatmulEpilog"),
        ((NARROW, NARROW), {"quantization_scales": {"a": 1, "b": 1}}, "scale of d is missing"),
        ((NARROW, NARROW), {"quantization_scales": dict.fromkeys("abcd", 1)}, "c is only for FP8"),
        ((NARROW, NARROW), BLOCKS | {"quantization_scales": {"a": 1, "b": 1}}, "needs an array"),
        ((NARROW, NARROW), BLOCKS | {"quantization_scales": {"a": A, "b": A}}, "scales of a have"),
        ((A, A), {"options": {"result_type": CudaDataType.CUDA_R_8I}}, "result_type must"),
        ((A, A), {"options": {"memory_limit": "much"}}, "memory_limit must"),
        ((A, A), {"options": {"inplace": True}}, "inplace needs"),
        ((A, A), {"options": {"allocator": 3}}, "allocator must"),
        ((A, A), {"options": {"blocks": 3}}, "blocks"),
    ],
)
def test_refusals(args, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        matmul(*args, **options)


@pytest.mark.parametrize("alpha", [1j, "much", [1, 2]])
def test_an_unusable_alpha_is_a_value_error(alpha):
    with pytest.raises(ValueError, match="alpha"):
        matmul(A, A, alpha=alpha)


def test_alpha_may_be_anything_that_converts_to_a_number():
    assert_array_equal(matmul(A, A, alpha=np.array(0.5)), 2 * A)


@pytest.mark.parametrize(
    "ignored, name",
    [
        ({"beta": 2}, "beta"),
        (BLOCKS | {"quantization_scales": {"a": 3}}, "a_scale"),
        ({"epilog_inputs": {"bias": A[0]}}, "epilog_inputs"),
    ],
)
def test_what_nvmath_ignores_is_ignored_with_a_warning(ignored, name, caplog):
    assert_array_equal(matmul(A, A, **ignored), 4 * A)
    assert f"{name} is ignored" in caplog.text


@pytest.mark.parametrize(
    "written, expected",
    [("2.5e1 KB", 25_000), ("+.5 kiB", 512), ("1e1 %", 20), (0.25, 50), (3e3, 3000)],
)
def test_spellings_of_the_memory_limit(written, expected):
    assert parse_memory_limit(written).of(200) == expected


def test_none_stands_for_an_options_default():
    assert api.MatmulOptions(sm_count_target=None, memory_limit=None) == api.MatmulOptions()
    assert api.MatmulPlanPreferences(None, None, None, None) == api.MatmulPlanPreferences()
    assert api.MatmulComputeType is api.ComputeType


def test_a_parameter_is_multiplied_with_no_gradient(torch):
    weight = torch.nn.Parameter(torch.ones(4, 4, dtype=torch.float16))
    result = matmul(weight, weight)
    assert (result == 4).all() and not result.requires_grad


def test_one_auxiliary_input_serves_a_whole_batch(rng):
    a, b = small(rng, (2, 13, 9), np.float32), small(rng, (9, 10), np.float32)
    kept = rng.random((13, 10)) < 0.5
    inputs = {"relu_aux": np.packbits(kept, 0, "little")}
    assert_array_equal(matmul(a, b, epilog=MatmulEpilog.DRELU, epilog_inputs=inputs), a @ b * kept)


@pytest.mark.parametrize("name", ["BGRADA", "BGRADB"])
def test_sums_over_k_take_the_operands_scale_and_the_dtype_of_c(rng, name):
    a, b = small(rng, (16, 32), float8_e4m3fn), small(rng, (32, 24), float8_e4m3fn)
    scales = {"a": 2, "b": np.float32([4]), "d": 1}
    _, outputs = matmul(
        a,
        b,
        np.zeros((16, 24), bfloat16),
        alpha=3,
        beta=0,
        epilog=MatmulEpilog[name],
        quantization_scales=scales,
        options={"result_type": CudaDataType.CUDA_R_8F_E4M3},
    )
    sums = 2 * exact(a).sum(1) if name == "BGRADA" else 4 * exact(b).sum(0)
    assert_array_equal(outputs[name.lower()], sums.astype(bfloat16), strict=True)


@pytest.mark.slow
def test_an_mx_result_of_an_epilog_is_the_next_operand(rng):
    a = dk.mx.quantize(small(rng, (128, 128)) * 2.0 ** rng.integers(0, 9, (128, 1)), layout="tiled")
    b = dk.mx.quantize(np.eye(128, dtype=np.float32), layout="tiled", axis=0)
    scales = {"a": a.scales, "b": b.scales}
    d, outputs = matmul(
        a.data, b.data, epilog=MatmulEpilog.RELU, quantization_scales=scales, **BLOCKS
    )
    scales["a"] = outputs["d_out_scale"]
    options = {"block_scaling": True, "result_type": CudaDataType.CUDA_R_32F}
    again = matmul(d, b.data.view(np.uint8), quantization_scales=scales, options=options)
    assert_array_equal(again, dk.mx.apply_mxfp8_scale(d, scales["a"]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["RELU_AUX", "GELU_AUX", "BGRADA"])
def test_repeated_and_captured_calls_give_the_first_calls_values(torch, name):
    a, b = (torch.randint(-2, 3, s, device="cuda").half() for s in [(2, 70, 64), (64, 48)])
    first = matmul(a, b, alpha=2, epilog=MatmulEpilog[name])
    later = [matmul(a, b, alpha=2, epilog=MatmulEpilog[name]) for _ in range(3)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        later.append(matmul(a, b, alpha=2, epilog=MatmulEpilog[name]))
    graph.replay()
    torch.testing.assert_close(later, [first] * 4, atol=0, rtol=0)


@pytest.mark.gpu
def test_a_stream_and_an_allocator(torch):
    class Allocator:
        def memalloc(self, size):
            block = torch.empty(size, dtype=torch.uint8, device="cuda")
            sizes.append(size)
            return type("Memory", (), {"device_ptr": block.data_ptr(), "block": block})

    sizes, stream = [], torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        a = torch.ones(515, 515, device="cuda", dtype=torch.float16)
    result = matmul(a, a, options={"allocator": Allocator(), "sm_count_target": 8}, stream=stream)
    stream.synchronize()
    assert (result == 515).all() and sizes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["RELU_AUX_BIAS", "GELU_AUX", "BGRADB"])
def test_against_nvmath_itself(torch, name):
    theirs = pytest.importorskip("nvmath.linalg.advanced")
    a, b = (torch.randint(-2, 3, s, device="cuda").half() / 4 for s in [(256, 128), (128, 192)])
    a, b = a.T.contiguous().T, b if name == "BGRADB" else b.T.contiguous().T
    given = {"epilog": theirs.MatmulEpilog[name], "options": theirs.MatmulOptions()}
    given["epilog_inputs"] = {"bias": a[:, 0].clone()} if "BIAS" in name else None
    torch.testing.assert_close(
        matmul(a, b, **given), theirs.matmul(a, b, **given), atol=2e-3, rtol=2e-3
    )
