"""How Hopper runs a block: in a cluster, with registers moved between its warpgroups."""

from typing import Any

import numpy as np

from typing_ext.codegen.define import Plan, Value, device_function, plan_call, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.types import constant
from typing_ext.language.inline_ptx import ptx
from typing_ext.tensor_cores.kernel_notes import note_cluster

_rank = ptx("mov.u32 $0, %cluster_ctarank;", np.int32, pure=True)
sync_cluster = ptx("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;", None)


@device_function
def cluster(blocks: Any) -> Plan:
    """This block's rank among `blocks` neighbours along x, which will run together.

    Call it in the kernel's own body. The emulator runs only clusters of one.
    """
    count = constant("blocks", blocks)
    if count not in (1, 2, 4, 8):
        raise refuse(f"a cluster has 1, 2, 4 or 8 blocks, not {count}")
    if count == 1:
        return Plan(types.int32, lambda site: site.context.get_constant(types.int32, 0))
    call = plan_call(_rank)

    def emit(site: Value) -> Any:
        note_cluster(site, count)
        return call.emit(site=site)

    return Plan(types.int32, emit)


@specialised
def set_registers(count: Any, before: Any) -> Any:
    """Give each thread of this warpgroup `count` registers, where it had `before`.

    The kernel needs `launch_bounds=(threads, 1)`, and a branch of its own for each role.
    """
    wanted, held = constant("count", count), constant("before", before)
    if wanted not in range(24, 257, 8):
        raise refuse(f"count must be a multiple of 8 from 24 to 256, not {wanted}")
    text = f"setmaxnreg.{'inc' if wanted > held else 'dec'}.sync.aligned.u32 {wanted:d};"
    change = ptx(text, None, portable=lambda: None)
    return lambda: change()
