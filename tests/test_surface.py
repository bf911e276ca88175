"""The public names are a promise: this list only grows, and the manual has each of them."""

import ast
import inspect
import itertools
import re

import devkit as dk
from devkit import distributed, nvmath_api, testing
from tests.processes import ROOT, output_of

PUBLIC = {
    dk: "EmulatorError Epilog KernelTypeError Summary apply bias bitcast epilog fma gelu gelu_tanh "
    "gelu_tanh_fast identity launch load memory mx relu relu6 sigmoid silu store summary tanh "
    "uses_gpu vector where Complex Vector approx atomic_add block_reduce block_scan ceil clamp "
    "concat convert copysign cos dot dropout erf exp exp2 floor grid_reduce hypot isfinite isinf "
    "isnan log log2 map_lanes mean_and_variance np_float16x2 np_float16x4 pow ptx random round "
    "rsqrt shuffle shuffle_down shuffle_up shuffle_xor sin sqrt trunc unroll view warp_reduce "
    "warp_scan welford welford_merge layer_norm rms_norm softmax swiglu "
    "cross norm load_tile block_fft block_sort grid_scan reduce_into backward with_derivative "
    "cross_entropy "
    "Finding Profiler Timing Tuned autotune benchmark cpp sparse matmul stages tile",
    dk.cpp: "Code CompileError Kernel compile function kernel pointer",
    dk.sparse: "CSR DIA matmul matrix",
    dk.stages: "add amax column_sums gelu_backward gelu_tanh_backward relu_backward relu_mask "
    "row_sums save scale silu_backward",
    dk.tile: "TensorMap accumulator acquire barrier barrier_arrive barrier_expect barrier_wait "
    "assist apply arrive full indices load sync "
    "cluster commit_copies copy_async drain fragment_place load_a load_b mma multiply pipeline "
    "receive release set_registers shared store store_fragments tma_fence tma_load tma_store "
    "tma_wait wait_copies wgmma wgmma_wait",
    nvmath_api: "ComputeType CudaDataType InvalidMatmulState Matmul MatmulEpilog "
    "MatmulEpilogPreferences MatmulInnerShape MatmulNumericalImplFlags MatmulOptions "
    "MatmulPlanPreferences MatmulQuantizationScales MatmulReductionScheme matmul "
    "matrix_qualifiers_dtype Algorithm AlgorithmCapabilities MatmulComputeType helpers",
    nvmath_api.helpers.matmul: "BlockScalingFormat apply_mxfp8_scale create_mxfp8_scale "
    "expand_block_scale get_block_scale_offset get_mxfp8_scale_offset invert_mxfp8_scale "
    "quantize_to_fp4 to_block_scale unpack_fp4",
    distributed: "DistributedContext MPIProcessGroup ProcessGroup TorchProcessGroup all_gather "
    "all_reduce allocate_symmetric_memory column_parallel_matmul finalize free_symmetric_memory "
    "get_context initialize reduce_scatter row_parallel_matmul",
    testing: "devkit_emulator emulated",
    dk.approx: "cos exp exp2 log log2 reciprocal rsqrt sin sqrt tanh",
    dk.random: "bits normal philox uniform",
    dk.mx: "MXArray block_amax decode_scale encode_scale quantize quantize_block tiled_offset "
    "tiled_size DType FP8Array apply_mxfp8_scale create_mxfp8_scale dequantize_block "
    "get_mxfp8_scale_offset invert_mxfp8_scale invert_scale load load_file quantize_both_axes "
    "quantize_per_tensor save_file store zeros_like load_checkpoint",
    dk.memory: "MemoryManager Stats install stats trim GrowableArray allow_peer cupy_allocator "
    "hold leak_report plot_timeline reset_peaks timeline use_for_torch",
}
LANE_TYPES = (
    "int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64 complex32 complex64 complex128"
)
VECTORS = [f"{t}x{n}" for t, n in itertools.product(LANE_TYPES.split(), (2, 3, 4, 8, 16, 32))]
VECTORS += ["half2", "half4", "complex32", "complex64", "complex128"]


def test_the_public_names():
    vectors = {*VECTORS, *(f"{name}_type" for name in VECTORS)}
    for module, names in PUBLIC.items():
        assert set(module.__all__) == set(names.split()) | (vectors if module is dk else set())
        assert all(hasattr(module, name) for name in module.__all__)


def test_the_reference_lists_them():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text()))
    assert not {name for names in PUBLIC.values() for name in names.split()} - listed


def test_editors_see_every_name_without_importing():
    source = "".join((ROOT / "devkit" / f).read_text() for f in ("__init__.py", "_for_editors.pyi"))
    nodes = list(ast.walk(ast.parse(source)))
    bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    bound |= {n.name for n in nodes if isinstance(n, (ast.alias, ast.FunctionDef))}
    assert not set(dk.__all__) - bound


def test_typing_ext_never_imports_devkit():
    assert output_of("import sys, typing_ext; print('devkit' in sys.modules)") == "False"


def test_a_device_function_shows_its_rules_parameters_with_the_callers_types():
    def outline(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    functions = [getattr(module, name) for module in PUBLIC for name in module.__all__]
    signed = [f for f in functions if inspect.isfunction(f) and hasattr(f, "__signature__")]
    assert {dk.load, dk.shuffle_up, dk.approx.sin, dk.mx.store, dk.tile.wgmma} <= set(signed)
    assert not [f.__name__ for f in signed if outline(f) != outline(inspect.unwrap(f))]
    assert inspect.signature(dk.load).parameters["lanes"].annotation == int | None
