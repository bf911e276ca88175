"""Checking an epilog against the array that a host operation runs it over."""

import itertools
from collections.abc import Collection

from typing_ext.core.formats import Format, format_of_dtype

from ..cache.compiled import result_format
from ..runtime import checks
from ..runtime.arrays import Array
from .chain import Epilog


def check_fusion(
    epilog: Epilog, lanes: int, read: dict[str, Array], written: dict[str, Array]
) -> Format:
    """Refuse what would go wrong in the kernel, and return the format of the epilog's result.

    The epilog runs over values like the first array that is `read`.
    """
    name, x = next(iter(read.items()))
    format, shape = format_of_dtype(x.dtype, f"the dtype of {name}"), x.shape or (1,)
    return check_epilog(epilog, format, lanes, shape, read, written, in_place=read)


def check_epilog(
    epilog: Epilog,
    format: Format,
    lanes: int,
    shape: tuple[int, ...],
    read: dict[str, Array],
    written: dict[str, Array],
    in_place: Collection[str],
) -> Format:
    """As `check_fusion`, over a result of any format and shape.

    An output may be an operand, or one of the inputs named `in_place`, element for element.
    """
    operands = epilog._arrays()
    inputs = [*read.items(), *((str(slot), array) for slot, array in operands)]
    outputs = list(written.items())
    checks.require_usable_together(inputs + outputs)
    for check in epilog._checks:
        check(shape)
    result = result_format(epilog._numba_type_, format, lanes, len(shape))
    for slot, array in operands:
        if "read" in slot.uses and not checks.broadcasts(array.shape, shape):
            raise ValueError(f"{slot} has shape {array.shape}, which does not broadcast to {shape}")
        if "written" in slot.uses:
            checks.require_output(str(slot), array, shape)
            outputs.append((str(slot), array))
    for name, output in outputs:
        for input_name, array in read.items():
            if input_name not in in_place and checks.overlap(output, array):
                raise ValueError(f"{name} overlaps {input_name}, which is still being read")
        checks.require_no_hazard(name, output, inputs)
    for (name, output), (other_name, other) in itertools.combinations(outputs, 2):
        if name in written and checks.overlap(output, other):
            raise ValueError(f"{name} overlaps {other_name}, and both are written")
    return result
