site_name: devkit
strict: true
theme: readthedocs
hooks: [docs/docstrings.py]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - In a kernel: [vectors.md, stencils.md, complex.md, dtypes.md, math.md, threads.md, fft.md, random.md, ptx.md, tile.md]
  - On arrays: [epilogs.md, matmul.md, nvmath.md, rows.md, gradients.md, sparse.md, distributed.md]
  - MX: [mx.md, mx-kernels.md, mx-exchange.md, checkpoints.md]
  - Running: [launching.md, memory.md, tools.md, cache.md, emulator.md, cpp.md, settings.md]
  - About: [performance.md, benchmarks.md, moving.md, limits.md, internals.md]
  - Reference: [reference.md, docstrings.md]
