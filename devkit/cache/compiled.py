"""Takes kernels, and what typing finds out about epilogs, from the cache or compiles them."""

import functools
import logging
from collections.abc import Callable
from typing import TypeVar

from numba import cuda

from typing_ext.compat import CUDADispatcher, dependencies, stored, types
from typing_ext.compat.stored import CompiledKernel
from typing_ext.core.formats import COMPLEX, FORMATS, Format
from typing_ext.language import epilog

from . import extensions, frozen, store
from .identity import Identity
from .origins import Uncacheable, environment
from .store import Entry

Result = TypeVar("Result")
_FORMATS = {str(format): format for format in (*FORMATS, *COMPLEX.values())}
_log = logging.getLogger("devkit.cache")
lookups = 0  # This counts the calls of `through_cache`, any of which may compile.


def through_cache(
    name: str,
    subject: tuple[object, ...],
    compute: Callable[[], Result],
    to_entry: Callable[[Result, Identity], Entry],
    from_entry: Callable[[Entry], Result],
) -> Result:
    """Return the stored result for `subject`, or compute it and store it.

    Args:
        name: What the log and the cache's listing call the result.
        subject: The objects that decide the result. The key covers all that they lead to.
        compute: Makes the result on a miss.
        to_entry: Turns a result into an entry. It may raise Uncacheable to store nothing.
        from_entry: Turns an entry back into a result.
    """

    def identify() -> Identity:
        extensions.refresh()
        return Identity(environment(), subject, extensions.rules_for(None))

    global lookups
    lookups += 1
    if not store.size_cap():
        return compute()
    try:
        identity = identify()
    except Uncacheable as reason:
        _log.info("%s is not cached: %s", name, reason)
        return compute()
    if entry := store.read(identity.digest):
        _log.info("%s comes from the cache", name)
        for slot, uses in zip(identity.slots, entry.facts["uses"], strict=True):
            slot.uses.update(uses)
        return from_entry(entry)
    result = compute()
    try:
        if identify().digest != identity.digest or not frozen.is_current(identity):
            raise Uncacheable("a global or a file changed after Numba had read it")
        entry = to_entry(result, identity)
    except Uncacheable as reason:
        _log.info("%s is not cached: %s", name, reason)
    else:
        entry.facts.update(name=name, uses=[sorted(slot.uses) for slot in identity.slots])
        store.write(identity.digest, entry)
    return result


def load(kernel: CUDADispatcher, parameters: tuple[types.Type, ...]) -> CompiledKernel:
    """Return Numba's compiled kernel for the current device, which plain launches share."""
    if loaded := kernel.overloads.get(parameters):
        return loaded
    architecture = stored.current_architecture()

    def compile_it() -> CompiledKernel:
        stored.forget_linked_files()
        return kernel.compile(parameters)

    def to_entry(loaded: CompiledKernel, identity: Identity) -> Entry:
        if not (found := stored.cubin_of(loaded)):
            raise Uncacheable("launching it needs more than its cubin")
        if dependencies.linked_files(loaded) - identity.files:
            raise Uncacheable("it links a file that its globals do not lead to")
        target = "sm_" + "".join(map(str, architecture))
        return Entry({"kind": "kernel", "target": target, "entry": found[0]}, found[1])

    with stored.compiler_lock:
        return kernel.overloads.get(parameters) or through_cache(
            kernel.__name__,
            (kernel, parameters, architecture, cuda.driver.driver.get_version()),
            compile_it,
            to_entry,
            lambda entry: stored.restore(kernel, parameters, entry.facts["entry"], entry.data),
        )


@functools.lru_cache(maxsize=1024)
def result_format(chain: epilog.EpilogType, format: Format, count: int, rank: int) -> Format:
    """Return the format that the stages give for such a vector, and fill in their slots' uses."""
    if not chain.stages:
        return format.widened
    return through_cache(
        str(chain),
        (chain, format, count, rank),
        lambda: epilog.result_format(chain, format, count, rank),
        lambda result, _: Entry({"kind": "epilog", "result": str(result)}),
        lambda entry: _FORMATS[entry.facts["result"]],
    )


@functools.lru_cache(maxsize=1024)
def runs_flat(chain: epilog.EpilogType, format: Format, count: int) -> bool:
    """Return whether the stages, with their operands made flat, can run at a flat position."""
    return not chain.stages or through_cache(
        str(chain),
        ("flat", chain, format, count),
        lambda: epilog.runs_flat(chain, format, count),
        lambda result, _: Entry({"kind": "epilog", "is_flat": result}),
        lambda entry: bool(entry.facts["is_flat"]),
    )
