"""What the pretend device says about itself: an H100's limits, on a few multiprocessors."""

from ..runtime.device.geometry import MAX_BLOCK, MAX_GRID, MAX_SHARED_BYTES, MAX_THREADS
from ..runtime.device.target import EMULATOR

NAME = "devkit CPU emulator"
# These are the driver's device attributes, by the end of their names. Every other one is 0.
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": EMULATOR.capability[0],
    "COMPUTE_CAPABILITY_MINOR": EMULATOR.capability[1],
    "MULTIPROCESSOR_COUNT": EMULATOR.multiprocessors,
    "WARP_SIZE": 32,
    "MAX_THREADS_PER_BLOCK": MAX_THREADS,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
    **{f"MAX_BLOCK_DIM_{axis}": most for axis, most in zip("XYZ", MAX_BLOCK, strict=True)},
    **{f"MAX_GRID_DIM_{axis}": most for axis, most in zip("XYZ", MAX_GRID, strict=True)},
    "MAX_REGISTERS_PER_BLOCK": 65536,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": MAX_SHARED_BYTES,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 << 10,
    "RESERVED_SHARED_MEMORY_PER_BLOCK": 1 << 10,
    "TOTAL_CONSTANT_MEMORY": 64 << 10,
    "L2_CACHE_SIZE": 50 << 20,
    "MAX_PITCH": 2**31 - 1,
    "CLOCK_RATE": 1_980_000,
    "MEMORY_CLOCK_RATE": 2_619_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 2,
    "CAN_MAP_HOST_MEMORY": 1,
    "CONCURRENT_MANAGED_ACCESS": 1,
    "COOPERATIVE_LAUNCH": 1,
    "HOST_REGISTER_SUPPORTED": 1,
    "MANAGED_MEMORY": 1,
    "UNIFIED_ADDRESSING": 1,
}
