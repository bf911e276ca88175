"""Warp operations, for all the warps of a block at once. Arrays have a row for each warp."""

import numpy as np

from .fibers import Flags, Records, State, Words

_LANE = np.arange(32)
_BIT = 1 << _LANE
_PREDICATE = 32  # the bit of a result that holds it


def _pairs_equal(values: Words) -> Flags:
    return values[:, :, None] == values[:, None, :]


def _as_mask(pairs: Flags) -> Words:
    return pairs @ _BIT


def _shuffle(warps: Records, group: Words) -> Words:
    mode, segment, clamp, b = (
        warps["c"] >> 16,
        warps["c"] >> 8 & 31,
        warps["c"] & 31,
        warps["b"] & 31,
    )
    first = _LANE & segment
    bound = first | clamp & ~segment
    source = np.choose(mode & 3, [first | b & ~segment, _LANE - b, _LANE + b, _LANE ^ b])
    is_valid = np.where(mode == 1, source >= bound, source <= bound)
    source = np.where(is_valid, source, _LANE)
    # A lane that takes no part gives an undefined value on a GPU. All ones is NaN, and shows.
    values = np.where(group >> source & 1, np.take_along_axis(warps["a"], source, 1), 0xFFFFFFFF)
    return values | is_valid.astype(np.int64) << _PREDICATE


def _vote(warps: Records, group: Words) -> Words:
    ballot = _as_mask(warps["b"] != 0)[:, None] & group
    every, some = ballot == group, ballot != 0
    return ballot | np.choose(warps["a"] & 3, [every, some, every | ~some, 0]) << _PREDICATE


def _match_any(warps: Records, group: Words) -> Words:
    return _as_mask(_pairs_equal(warps["a"])) & group


def _match_all(warps: Records, group: Words) -> Words:
    return np.where(_match_any(warps, group) == group, group | 1 << _PREDICATE, 0)


_RESULTS = {
    State.SYNC_WARP: lambda warps, group: group,
    State.SHUFFLE: _shuffle,
    State.VOTE: _vote,
    State.MATCH_ANY: _match_any,
    State.MATCH_ALL: _match_all,
}


def outside_own_mask(warps: Records) -> Flags:
    """Return which threads wait in a warp operation whose mask leaves them out."""
    return (warps["state"] >= State.SYNC_WARP) & (warps["mask"] & _BIT == 0)


def lanes_of(masks: Words) -> Flags:
    """Return a row of 32 flags for each thread's mask."""
    return masks.reshape(-1, 1) & _BIT != 0


def complete(warps: Records) -> Words:
    """Finish each operation whose lanes have all arrived or ended, and return their masks."""
    states = warps["state"].copy()
    asking = states == State.ACTIVE_MASK
    if asking.any():
        together = _pairs_equal(warps["site"]) & _pairs_equal(warps["line"]) & asking[:, None, :]
        warps["result"][asking], warps["state"][asking] = _as_mask(together)[asking], State.READY
    if states.max() < State.SYNC_WARP:
        return np.zeros_like(states)
    group = _as_mask(_pairs_equal(states << 32 | warps["mask"])) & warps["mask"]
    is_complete = warps["mask"] & ~(group | _as_mask(states == State.DONE)[:, None]) == 0
    for state, results in _RESULTS.items():
        chosen = is_complete & (states == state)
        if chosen.any():
            warps["result"][chosen], warps["state"][chosen] = (
                results(warps, group)[chosen],
                State.READY,
            )
    return np.where(is_complete & (states >= State.SYNC_WARP), warps["mask"], 0)
