"""Writes docs/performance.md and its chart from docs/benchmarks.json."""

import json
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
COPY, RMM = "of a copy's bandwidth", "of the faster RMM's time"
# By section: each benchmark's job, and what its ratio is of.
SECTIONS = {
    "Matrix products": {
        "matmul": ("bfloat16", "of cuBLAS's speed"),
        "matmul_bias_gelu": ("With bias + GELU", "of cuBLASLt's speed"),
        "matmul_into_mx": ("With bias + GELU, into MXFP8", "of torch.compile's speed"),
        "matmul_swiglu": ("With SwiGLU", "of torch.compile's speed"),
        "matmul_fp8": ("FP8", "of cuBLASLt's speed"),
        "matmul_fp8_fast": ("FP8, fast accumulation", "of cuBLASLt's speed"),
        "matmul_mx": ("MXFP8 operands", "of bfloat16 cuBLAS's speed"),
        "matmul_mx_small_m": (
            "16 rows by MXFP8 weights, host time included",
            "of bfloat16 cuBLAS's speed",
        ),
        "matmul_nvfp4": ("NVFP4 weights, 1 to 8192 rows", "of bfloat16 cuBLAS's speed"),
        "matmul_block_fp8": ("Block FP8 operands", "of torch._scaled_mm's speed"),
        "matmul_ragged": ("4099 x 2880 x 5003", "of cuBLAS's speed"),
        "matmul_grouped": ("Experts", "of torch._grouped_mm's speed"),
        "matmul_grouped_mxfp4": ("Experts in MXFP4", "of bfloat16 torch._grouped_mm's speed"),
        "matmul_int8": ("int8", "of torch._int_mm's speed"),
        "matmul_tf32": ("TF32", "of cuBLAS's speed"),
        "matmul_mma_sync": ("The kernel of other cards", "of cuBLAS's speed"),
    },
    "Memory-bound jobs": {
        "kernel_bias_gelu": ("Bias + GELU in a user's kernel", COPY),
        "mlir_bias_gelu": ("The same under numba-cuda-mlir", COPY),
        "apply_bias_gelu": ("Bias + GELU through apply", COPY),
        "mx_tiled": ("MXFP8", COPY),
        "bias_gelu_mx": ("Bias + GELU + MXFP8", COPY),
        "mx_columns": ("MXFP8 down columns", COPY),
        "mx_both_axes": ("MXFP8 along both axes", COPY),
        "mx_dequantize": ("Dequantising, the slower way", COPY),
        "mx_narrow": ("MXFP4", COPY),
        "fp8_per_tensor": ("FP8 with one scale", COPY),
        "quantize_nvfp4": ("NVFP4, counting both reads", COPY),
        "quantize_block_fp8": ("Block FP8, the slower block", COPY),
        "rmsnorm_mx": ("RMSNorm into MXFP8", COPY),
        "layernorm_mx": ("Residual + LayerNorm into MXFP8", COPY),
        "swiglu_mx": ("SwiGLU into MXFP8", COPY),
        "softmax": ("Softmax", COPY),
        "mx_ragged": ("MX and row jobs on 4099 x 2880, the lowest", "of the fastest peer's speed"),
        "mx_small": ("The same on 64 x 4096, the lowest", "of the fastest peer's speed"),
        "complex32_multiply": ("complex32 product", COPY),
        "stencil_2d": ("A five-point stencil, as a stage", COPY),
        "stencil_3d": ("A seven-point stencil", COPY),
        "block_fft": ("Batched FFTs of 64 to 4096 points", "of cuFFT's speed"),
        "fft_convolution": ("FFT convolution of rows of 1024", COPY),
        "diagonal_product": ("Five-diagonal matrix by a vector", COPY),
        "collective_kernels": ("The collectives' kernels", COPY),
    },
    "Attention": {
        "attention": ("The course's forward attention", "of cuDNN's speed"),
        "attention_soft_cap": ("With a soft cap", "of compiled FlexAttention's speed"),
    },
    "Training": {
        "train_mlp": ("RMSNorm and a SwiGLU MLP, both passes", "of the faster torch's speed"),
        "rows_backward": ("The backward pass of norms and softmax", "of the faster torch's speed"),
        "cross_entropy": ("Cross-entropy, both passes", "of the faster torch's speed"),
    },
    "Arithmetic": {
        "packed_fma": ("half2 and bfloat16x2 FMA", "of CUDA C++'s speed"),
        "block_reduce": ("Block reduction", "of CUB's speed"),
        "block_sort": ("Block sort, the mean of four", "of CUB's speed"),
        "grid_scan": ("Running totals of a whole array", "of CUB's speed"),
        "rgb_resize": ("Bilinear resize of RGB bytes", "of plain Numba's speed"),
        "n_body": ("Gravity between all pairs", "of plain Numba's speed"),
        "linked_function": ("A Python function linked into C++", "of CUDA C++'s speed"),
    },
    "The host, and bytes": {
        "launch": ("A launch on Numba arrays", "of Numba's time"),
        "launch_torch": ("A launch on torch tensors", "of the faster torch.add's time"),
        "first_compile": ("The demo's first compile", ""),
        "warm_start": ("Its first result, from the cache", "of the compile's time"),
        "import_time": ("import devkit, after Numba", ""),
        "emulator": ("The emulator, on a kernel with barriers", "times the simulator's speed"),
        "wire_bytes": ("An all-reduce's bytes on the wire", "of bfloat16's"),
        "allocate_free": ("Allocate and free, the highest", RMM),
        "allocate_free_hard": ("The same, large or seldom repeated", RMM),
        "allocate_flat": ("With 100,000 live blocks", "of the time with 100"),
        "device_array": ("cuda.device_array and free", RMM),
        "growing_trace": ("Growing buffers", "of peak live bytes mapped"),
        "scattered": ("40 % of the card among scattered free blocks", ""),
    },
}
# By group of the sweep: its work, and its peer.
SWEEP = {
    "bfloat16": ("Language-model layers, 1 to 8192 rows", "cuBLAS"),
    "mxfp8": ("The same with MXFP8 weights", "cuBLAS on bfloat16"),
    "mxfp4": ("The same with MXFP4 weights", "cuBLAS on bfloat16"),
    "fp8": ("The same in FP8, with row and column scales", "cuBLASLt"),
    "layouts": ("Transposes, deep K and batches", "cuBLAS"),
    "wide": ("float32, float64 and complex", "cuBLAS"),
    "rows": ("Norms and softmax", "torch or torch.compile"),
    "apply": ("Epilogs on odd widths and views, and sums", "torch or torch.compile"),
    "quantize": ("Quantising into MX", "torchao, eager or compiled"),
    "host": ("Small eager calls, host time included", "eager torch"),
}
# With what their bars' labels start.
CHARTED = {"Matrix products": "Matmul: ", "Memory-bound jobs": "", "Arithmetic": ""}


def row(report, name, job, unit):
    times, outcomes = (report[key].get(name, {}) for key in ("microseconds", "outcomes"))
    cells = [f"{who}: {time:.1f}" for who, time in times.items()]
    cells += [
        f"{who}: {x:.2f}" if isinstance(x, float) else f"{who}: {x}" for who, x in outcomes.items()
    ]
    ratio = report["ratios"].get(name)
    shown = "" if ratio is None else f"{ratio:#.3g}".rstrip(".") + f" {unit}"
    is_loss = (ratio or 1) < 0.995 if "'s speed" in unit else "'s time" in unit and ratio > 1
    return f"| {job} (`{name}`) | {f'**{shown}**' if is_loss else shown} | {'<br>'.join(cells)} |"


def sweep_rows(report):
    for group, cases in report["sweep"].items():
        (work, peer), worst = SWEEP[group], min(cases, key=cases.get)
        mean = report["ratios"][f"sweep_{group}_mean"]
        yield f"| {work} (`{group}`) | {peer} | {mean:.2f} | {cases[worst]:.2f} ({worst.strip()}) |"


def kept_from(report):
    if kept := report.get("kept"):
        yield f"Those that `kept` names in the JSON file are from commit {kept['commit']}."


def text(report):
    lines = [
        "# Performance",
        "",
        f"From one run on an {report['card']}, at commit {report['commit']}.",
        *kept_from(report),
        "`make benchmarks` writes this page from [benchmarks.json](benchmarks.json), which has the",
        "versions. The method is in [Benchmarks](benchmarks.md). Ratios that lose are in bold.",
        "",
        "![Speed as a share of the peer's, or of a copy's](performance.svg)",
        "",
        "## The sweep",
        "",
        "This is devkit's speed over its fastest peer's, on many shapes of each kind.",
        "",
        "| Work | Peer | Geometric mean | Worst case |",
        "| --- | --- | --- | --- |",
        *sweep_rows(report),
    ]
    for section, jobs in SECTIONS.items():
        lines += [
            "",
            f"## {section}",
            "",
            "| Job | Ratio | Microseconds, and outcomes |",
            "| --- | --- | --- |",
        ]
        ran = report["microseconds"].keys() | report["outcomes"].keys()
        lines += [row(report, name, *jobs[name]) for name in jobs if name in ran]
    return "\n".join(lines) + "\n"


def chart(report, file):
    import matplotlib
    from matplotlib.figure import Figure

    bars = {
        f"{CHARTED[section]}{job} ({unit.removeprefix('of ')})": report["ratios"][name]
        for section in CHARTED
        for name, (job, unit) in SECTIONS[section].items()
        if name in report["ratios"]
    }
    figure = Figure((10, 0.27 * len(bars) + 0.8), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), [min(ratio, 1.6) for ratio in bars.values()], color="#4477aa")
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in bars.values()], padding=3)
    axes.axvline(1, color="gray", linewidth=1, zorder=0)
    axes.set(xlim=(0, 1.8), ylim=(len(bars) - 0.4, -0.6), title=report["card"])
    axes.set_xlabel("Higher is faster. Bars stop at 1.6.")
    with matplotlib.rc_context({"svg.hashsalt": "devkit", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    results = json.loads((DOCS / "benchmarks.json").read_text())
    (DOCS / "performance.md").write_text(text(results))
    chart(results, DOCS / "performance.svg")
