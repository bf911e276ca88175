"""The occupancy table, against CUDA's own figures."""

import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest
from cuda import pathfinder

from devkit.runtime.device.architecture import _LIMITS, most_shared_bytes, occupancy

# It reads a card and a kernel from each line, and prints the blocks, or -1 for an unknown card.
CALCULATOR = r"""
#include <iostream>
#include <cuda_occupancy.h>

int main() {
  cudaOccDeviceProp card;
  card.maxThreadsPerBlock = 1024;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.warpSize = 32;
  card.sharedMemPerBlock = 48 * 1024;
  card.numSms = 1;
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = 1024;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  kernel.numBlockBarriers = 1;
  cudaOccDeviceState state;
  cudaOccResult fit;
  int threads;
  while (std::cin >> card.computeMajor >> card.computeMinor >> card.maxThreadsPerMultiprocessor
         >> card.sharedMemPerMultiprocessor >> card.sharedMemPerBlockOptin
         >> threads >> kernel.numRegs >> kernel.maxDynamicSharedSizeBytes) {
    card.reservedSharedMemPerBlock = card.computeMajor >= 8 ? 1024 : 0;
    auto error = cudaOccMaxActiveBlocksPerMultiprocessor(
        &fit, &card, &kernel, &state, threads, kernel.maxDynamicSharedSizeBytes);
    std::cout << (error ? -1 : fit.activeBlocksPerMultiprocessor) << "\n";
  }
}
"""


@pytest.mark.parametrize(
    "cc, warps, blocks, kib",
    [
        ((10, 0), 64, 32, 227),
        ((10, 1), 48, 24, 227),
        ((10, 3), 64, 32, 227),
        ((10, 7), 32, 16, 227),
        ((11, 0), 48, 24, 227),
        ((12, 1), 48, 24, 99),
    ],
)
def test_the_newest_architectures(cc, warps, blocks, kib):
    assert occupancy(cc, 256, 16, 0) == (1, warps // 8, "warps")
    assert occupancy(cc, 32, 16, 0) == (blocks / warps, blocks, "blocks")
    assert most_shared_bytes(cc) == 1024 * kib


def test_cudas_calculator_agrees_on_every_architecture_that_it_knows(tmp_path):
    headers = pathfinder.find_nvidia_header_directory("cudart")
    if not (shutil.which("g++") and headers and Path(headers, "cuda_occupancy.h").exists()):
        pytest.skip("needs g++ and cuda_occupancy.h")
    source, program = tmp_path / "calculator.cpp", tmp_path / "calculator"
    source.write_text(CALCULATOR)
    subprocess.run(["g++", source, f"-I{headers}", "-o", program], check=True)
    known = []
    for cc, limits in _LIMITS.items():
        most = most_shared_bytes(cc)
        card = *cc, 32 * limits.warps, 1024 * limits.shared_kib, most
        threads, registers = (1, 33, 96, 256, 416, 1024, 1056), (0, 33, 64, 168, 255)
        kernels = list(product(threads, registers, (0, 1, 3200, 7000, 49153, most, most + 1)))
        lines = "\n".join(" ".join(map(str, card + kernel)) for kernel in kernels)
        expected = list(map(int, subprocess.check_output(program, input=lines, text=True).split()))
        if -1 not in expected:
            known.append(cc)
            assert [occupancy(cc, *kernel).blocks for kernel in kernels] == expected, cc
    assert {(7, 5), (9, 0)} <= set(known)
