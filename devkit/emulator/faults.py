"""The words for what a thread did wrong."""

from typing_ext.compat.notes import VERBS, IndexUse

from .fibers import LOCAL_BYTES, Fault, Record
from .thread_operations import REFUSALS

_TEXTS = {
    Fault.OUTSIDE: "{verb} {size} bytes outside every array that it may {use}",
    Fault.MISALIGNED: "{verb} {size} bytes at the misaligned address {address:#x}",
    Fault.LOCAL_MEMORY: f"needed more than {LOCAL_BYTES} bytes of local memory",
    Fault.RECURSION: "recursed too deeply",
    Fault.TRAP: "reached a trap, or code whose behaviour is undefined",
}


def _stray_index(index: int, extent: int, use: IndexUse) -> str:
    verb, written = VERBS[use.verb], index - extent if use.wraps and index < 0 else index
    access = f"{verb} {use.size} bytes" if use.size else verb
    # Through a subscript, a thread may reach only the array that it names.
    is_inner = use.axis_from_one > 1
    where = "one axis of an array" if is_inner else "every array that it may reach"
    axis = f"axis {use.axis_from_one - 1}" if use.axis_from_one else "the flat array"
    return f"{access} outside {where}: index {written} is past {axis}, whose extent is {extent}"


def describe(thread: Record) -> str:
    """Return what a faulted thread did, as the rest of a sentence that names the thread."""
    fault, (a, b, c) = Fault(thread["mask"]), thread[["a", "b", "c"]].item()
    if fault == Fault.INDEX:
        return _stray_index(a, b, IndexUse.unpack(c))
    if fault == Fault.REFUSED:
        return REFUSALS[a].replace("$0", str(b))
    verb, use = ("wrote", "write") if c else ("read", "read")
    return _TEXTS[fault].format(verb=verb, use=use, size=b, address=a)
