"""Annotations for the values that the matmul kernels handle. Numba ignores them."""

from typing_ext.core.hints import DeviceArray, DeviceEpilog, DeviceMXArray
from typing_ext.tensor_cores import hints

Matrix = DeviceArray | DeviceMXArray  # An operand or a result, which may have batch axes.
Stages = tuple[DeviceEpilog, ...]  # These are the chains that `finish.finished` takes.
Coded = tuple[DeviceArray, DeviceMXArray]  # These give a decoder its codes and its scales.
Accumulator = hints.Sums
Pipeline = hints.Pipeline
Tile = hints.Tile
DeviceTensorMap = hints.DeviceTensorMap
Ends = DeviceArray | tuple[()]  # A product with no groups has an empty tuple.
