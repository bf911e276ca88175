"""What `Driver` makes of a card's answers, with cuda.bindings played by a fake driver."""

import pytest
from cuda.bindings import driver as api
from numba import cuda

import devkit as dk
from devkit.memory import driver as calls
from devkit.memory.arena import Arena
from devkit.memory.driver import CudaAPIError, Driver, checked

from .fake_driver import GRANULE, FakeDriver
from .on_gpu import MIB, address, filled, holds, with_the_plugin

pytestmark = pytest.mark.usefixtures("young_collections_only")

TOTAL, RDMA = 1024 * GRANULE, "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"


class Card(FakeDriver):
    """`refuses_rdma_in` names the call that fails for a chunk with the flag."""

    def __init__(self):
        super().__init__(TOTAL)
        self.attributes = {"VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"}
        self.flags, self.refuses_rdma_in, self.page_cache = {}, None, 0

    def bindings(self):
        def create(size, properties, _):
            self._refuse("cuMemCreate", flag := properties.allocFlags.gpuDirectRDMACapable)
            self.flags[handle := self.create(size)] = flag
            return handle

        def set_access(start, size, access, _):
            self._refuse("cuMemSetAccess", self.flags[self.mappings[start]])
            self.allow_access(start, size, [entry.location.id for entry in access])

        def has(attribute, _):
            names = (f"CU_DEVICE_ATTRIBUTE_{name}" for name in self.attributes if name)
            return any(attribute == getattr(api.CUdevice_attribute, name) for name in names)

        unused = "cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"
        return dict.fromkeys(unused, lambda *_: 0) | {
            "cuDriverGetVersion": lambda: 13000,
            "cuDeviceTotalMem": lambda _: TOTAL,
            "cuDeviceGetAttribute": has,
            "cuMemGetAllocationGranularity": lambda *_: GRANULE,
            "cuMemGetInfo": lambda: (max(self.free_bytes() - self.page_cache, 0), TOTAL),
            "cuMemAddressReserve": lambda size, *_: self.reserve(size),
            "cuMemAddressFree": self.unreserve,
            "cuMemCreate": create,
            "cuMemRelease": self.release,
            "cuMemMap": lambda start, size, _, handle, __: self.map(start, size, handle),
            "cuMemSetAccess": set_access,
            "cuMemUnmap": self.unmap,
        }

    def _refuse(self, call, flag):
        if flag and call == self.refuses_rdma_in:
            raise CudaAPIError(api.CUresult.CUDA_ERROR_INVALID_DEVICE, "no RDMA")


@pytest.fixture
def card(monkeypatch):
    def with_status(call):
        def binding(*args):
            try:
                return api.CUresult.CUDA_SUCCESS, call(*args)
            except CudaAPIError as error:
                return error.code, None

        return binding

    card = Card()
    for name, call in card.bindings().items():
        monkeypatch.setattr(api, name, with_status(call))
    monkeypatch.setattr(Driver, "is_capturing", lambda _: False)
    return card


@pytest.mark.parametrize(
    "attribute, refusing, flag",
    [(RDMA, None, 1), (RDMA, "cuMemCreate", 0), (RDMA, "cuMemSetAccess", 0), (None, None, 0)],
)
def test_chunks_are_marked_for_rdma_where_that_works(card, attribute, refusing, flag):
    card.attributes.add(attribute)
    card.refuses_rdma_in, arena = refusing, Arena(Driver(0, 1))
    assert card.is_accessible(arena.allocate(1), 1)
    card.calls.clear()
    assert card.is_accessible(arena.allocate(GRANULE), GRANULE) and card.calls.count("create") == 1
    assert [card.flags[handle] for handle in card.handles] == [flag, flag] and len(card.ranges) == 1


def test_a_full_card_is_not_taken_for_a_refusal_of_rdma(card):
    card.attributes.add(RDMA)
    driver, everything = Driver(0, 1), card.create(TOTAL)
    with pytest.raises(CudaAPIError, match="OUT_OF_MEMORY"):
        driver.create(GRANULE)
    card.release(everything)
    assert card.flags[driver.create(GRANULE)] == 1


@pytest.mark.parametrize(
    "attribute, available, free",
    [
        ("INTEGRATED", TOTAL // 2, TOTAL // 2),
        ("INTEGRATED", 9 * TOTAL, TOTAL),
        ("INTEGRATED", None, TOTAL // 8),
        (None, TOTAL, TOTAL // 8),
    ],
)
def test_the_page_cache_is_free_only_to_a_card_that_shares_it(
    card, monkeypatch, tmp_path, attribute, available, free
):
    monkeypatch.setattr(calls, "_MEMINFO", meminfo := tmp_path / "meminfo")
    if available:
        meminfo.write_text(f"MemFree:    4 kB\nMemAvailable:   {available // 1024} kB\n")
    card.attributes.add(attribute)
    card.page_cache, arena = 7 * TOTAL // 8, Arena(Driver(0, 1))
    assert arena.free_and_total_bytes() == (free, TOTAL)
    with pytest.raises(CudaAPIError, match=f"0 mapped and {free} free"):
        arena.allocate(free + 1)
    assert card.is_accessible(arena.allocate(free), free)


def rdma_flag_of(array):
    handle = checked(api.cuMemRetainAllocationHandle, address(array))
    properties = checked(api.cuMemGetAllocationPropertiesFromHandle, handle)
    checked(api.cuMemRelease, handle)
    return bool(properties.allocFlags.gpuDirectRDMACapable)


@with_the_plugin()
def test_the_real_driver_sees_the_rdma_flag_if_it_takes_it():
    context = cuda.current_context()
    trial = Driver(context.device.id, context.handle)
    trial._properties.allocFlags.gpuDirectRDMACapable = 1
    is_taken = trial._has(RDMA) and trial._can_map_a_chunk()
    growable = dk.memory.GrowableArray(MIB, "uint8")
    for array in (filled(1, 1), filled(2 * MIB, 1), filled(100 * MIB, 1), growable):
        assert rdma_flag_of(array) == is_taken


@with_the_plugin()
def test_the_real_driver_maps_ranges_that_were_reserved_one_by_one():
    reserve, card = Driver.reserve, checked(api.cuDeviceTotalMem, cuda.get_current_device().id)

    def reserve_little(self, size):
        if size > card // 4:
            raise CudaAPIError(calls.OUT_OF_MEMORY, "the addresses are used up")
        return reserve(self, size)

    Driver.reserve = reserve_little
    arrays = [filled(size, n) for n, size in enumerate([1, 3 * MIB, 40 * MIB, *[200 * MIB] * 3])]
    assert all(holds(array, n) for n, array in enumerate(arrays))
    rows = dk.memory.GrowableArray(0, "uint8")
    rows.append(arrays[2])
    assert holds(rows.array, 2)
