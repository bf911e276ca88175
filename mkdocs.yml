site_name: devkit
strict: true
theme: readthedocs
hooks: [docs/docstrings.py]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Tutorial: [index.md]
  - Guides:
      - In your kernel: [vectors.md, stencils.md, complex.md, dtypes.md, math.md, threads.md, fft.md, random.md, ptx.md, tile.md]
      - On whole arrays: [epilogs.md, matmul.md, rows.md, gradients.md, sparse.md, distributed.md]
      - Quantised formats: [mx.md, mx-kernels.md, mx-exchange.md, checkpoints.md]
      - Running and measuring: [launching.md, tools.md, emulator.md, memory.md, cache.md]
      - With other tools: [mlir.md, cpp.md, nvmath.md, moving.md]
  - Reference: [reference.md, docstrings.md, settings.md, limits.md, performance.md]
  - Internals: [internals.md, benchmarks.md]
