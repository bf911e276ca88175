"""Checking an epilog against the array that a host operation runs it over."""

import itertools

from typing_ext.formats import Format, format_of_dtype

from ..cache.compiled import result_format
from ..runtime import checks
from ..runtime.arrays import Array
from .chain import Epilog


def _broadcasts(operand: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return all(n in (1, extent) for n, extent in zip(operand[::-1], shape[::-1], strict=False))


def check_fusion(
    epilog: Epilog, lanes: int, read: dict[str, Array], written: dict[str, Array]
) -> Format:
    """Refuse what would go wrong in the kernel, and return the format of the epilog's result.

    The epilog runs over values like the first array that is `read`.
    """
    name, x = next(iter(read.items()))
    format, shape = format_of_dtype(x.dtype, f"the dtype of {name}"), x.shape or (1,)
    operands = epilog._arrays()
    inputs = [*read.items(), *((str(slot), array) for slot, array in operands)]
    outputs = list(written.items())
    checks.require_usable_together(inputs + outputs)
    for check in epilog._checks:
        check(shape)
    result = result_format(epilog._numba_type_, format, lanes, len(shape))
    for slot, array in operands:
        if "read" in slot.uses and not _broadcasts(array.shape, shape):
            raise ValueError(f"{slot} has shape {array.shape}, which does not broadcast to {shape}")
        if "written" in slot.uses:
            checks.require_output(str(slot), array, shape)
            outputs.append((str(slot), array))
    for name, output in outputs:
        checks.require_no_hazard(name, output, inputs)
    for (name, output), (other_name, other) in itertools.combinations(outputs, 2):
        if name in written and checks.overlap(output, other):
            raise ValueError(f"{name} overlaps {other_name}, and both are written")
    return result
