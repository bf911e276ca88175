"""What a request does when it finds no mapped block: merge, wait, remap, or take more.

While a program's live bytes set records, the pool is thrifty, so that its peak follows the
program's. Once they stop, it takes more memory instead, so that a loop soon runs with no merging,
no waits and no mapping.
"""

from .quarantine import Quarantine

_THRIFTY_SHORTAGES = 32  # The pool stays thrifty for this many after a record.
_REQUESTS_AHEAD = 4
# As divisors of the limit: how much may stay unmerged, how much a host that runs ahead of the GPU
# may have freed, and how much of the card idle memory leaves to modules and other allocators.
_UNMERGED, _AHEAD, _HEADROOM = 256, 16, 32
_NOT_WORTH_A_WAIT = 64  # This is a divisor of the peak.


class Growth:
    """Tracks whether the pool is thrifty, and makes the choices that depend on it."""

    def __init__(self, granule: int) -> None:
        self._granule = granule
        self._record = self._thrifty_shortages = 0

    def note_shortage(self, peak_live_bytes: int) -> None:
        if abs(peak_live_bytes - self._record) >= self._granule:  # Users can reset the peak.
            self._record = peak_live_bytes
            self.note_record()
        elif self._thrifty_shortages:
            self._thrifty_shortages -= 1

    def note_record(self) -> None:
        self._thrifty_shortages = _THRIFTY_SHORTAGES

    def should_merge(self, ready_bytes: int, limit: int) -> bool:
        return self._thrifty_shortages > 0 or ready_bytes > limit // _UNMERGED

    def should_wait(self, size: int, quarantine: Quarantine, limit: int) -> bool:
        if quarantine.bytes >= max(_REQUESTS_AHEAD * size, limit // _AHEAD):
            return True
        negligible = max(self._record // _NOT_WORTH_A_WAIT, 8 * self._granule)
        # A request for a size just freed is a loop, however young.
        return (
            self._thrifty_shortages > 0
            and quarantine.bytes > negligible
            and not quarantine.holds_one_of(size)
        )

    def budget(self, peak_mapped_bytes: int, available: int, limit: int) -> int:
        """Return how much may be mapped before idle memory is reused, out of `available`."""
        roomy = min(limit, available - limit // _HEADROOM)
        return min(roomy, peak_mapped_bytes) if self._thrifty_shortages else roomy
