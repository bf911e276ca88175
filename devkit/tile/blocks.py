"""How Hopper runs a block: in a cluster, with registers moved between its warpgroups."""

import numpy as np
from llvmlite import ir

from typing_ext.codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    device_function,
    plan_call,
    specialised,
)
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.signatures import called_as
from typing_ext.core.types import constant
from typing_ext.language.inline_ptx import ptx
from typing_ext.tensor_cores import signatures
from typing_ext.tensor_cores.kernel_notes import note_cluster

_rank = ptx("mov.u32 $0, %cluster_ctarank;", np.int32, pure=True)
sync_cluster = ptx("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;", None)


@called_as(signatures.cluster)
@device_function
def cluster(blocks: types.Type) -> Plan:
    """Make neighbouring blocks along x run together, as a cluster.

    Call it in the kernel's own body. The emulator runs only clusters of one.

    Args:
        blocks: The constant number of blocks in a cluster: 1, 2, 4 or 8.

    Returns:
        This block's rank in its cluster, as an int32.

    Raises:
        KernelTypeError: If `blocks` is not one of those constants.

    Example:
        >>> rank = tile.cluster(2)
    """
    count = constant("blocks", blocks)
    if count not in (1, 2, 4, 8):
        raise refuse(f"a cluster has 1, 2, 4 or 8 blocks, not {count}")
    if count == 1:
        return Plan(types.int32, lambda site: site.context.get_constant(types.int32, 0))
    call = plan_call(_rank)

    def emit(site: Value) -> ir.Value:
        note_cluster(site, count)
        return call.emit(site=site)

    return Plan(types.int32, emit)


@called_as(signatures.set_registers)
@specialised
def set_registers(count: types.Type, before: types.Type) -> DeviceFunction:
    """Change how many registers each thread of this warpgroup has.

    The kernel needs `launch_bounds=(threads, 1)`, and a branch of its own for each role.

    Args:
        count: The constant number to have, a multiple of 8 from 24 to 256.
        before: The constant number that each thread has now.

    Raises:
        KernelTypeError: If either is not constant, or `count` is out of range.

    Example:
        >>> if cuda.threadIdx.x < 128:
        ...     tile.set_registers(40, 168)
    """
    wanted, held = constant("count", count), constant("before", before)
    if wanted not in range(24, 257, 8):
        raise refuse(f"count must be a multiple of 8 from 24 to 256, not {wanted}")
    text = f"setmaxnreg.{'inc' if wanted > held else 'dec'}.sync.aligned.u32 {wanted:d};"
    change = ptx(text, None, portable=lambda: None)
    return lambda: change()
