"""Reserving addresses where they may be scarce, as under `ulimit -v` or on a Jetson."""

from typing import NamedTuple

from .driver import INVALID_VALUE, OUT_OF_MEMORY, CudaAPIError, Driver
from .sizes import round_up


class OutOfAddresses(CudaAPIError):
    """The card may have the memory, but there is nowhere to map it."""


class Reservation(NamedTuple):
    start: int
    span: int


def reserve_up_to(driver: Driver, wanted: int, least: int) -> Reservation:
    """Reserve `wanted` bytes of addresses, or halve that until the driver agrees, down to `least`.

    Both are multiples of the driver's granularity.
    """
    span = max(wanted, least)
    while True:
        try:
            return Reservation(driver.reserve(span), span)
        except CudaAPIError as error:
            if error.code not in (OUT_OF_MEMORY, INVALID_VALUE):
                raise
            if span == least:
                reason = f"the driver refused to reserve {span} bytes of addresses"
                raise OutOfAddresses(OUT_OF_MEMORY, reason) from error
        span = max(least, round_up(span // 2, driver.granularity))
