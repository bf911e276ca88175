"""Which arrays a user's kernel writes, read from its PTX, so that their owners can be told."""

import collections
import functools
import re

from typing_ext.compat import CUDADispatcher, assembly

from ...cache.compiled import through_cache
from ...cache.store import Entry
from ..device.architecture import architecture_for
from .signatures import Signature

_NAME = r"%rd\d+|\w+_param_\d+"
# A 64-bit result of these points into the same array as one of the operands does.
_DERIVATION = re.compile(
    rf"\b(?:(?:ld\.param|mov|cvta|add|selp)[\w.:]*64\s+({_NAME}),|mad[\w.]*\s+({_NAME}),[^,;]*,[^,;]*,)([^;]*);"
)
_STORE = re.compile(rf"\b(?:st|atom|red|cp\.[\w.]*global\.shared)\b[^;\[]*\[({_NAME})")


def stores_in(ptx: str) -> set[int]:
    """Return the numbers of the parameters that the entry derives an address of a store from."""
    entry = re.split(r"\n}\s*\n(?=\.|\s*//|\s*$)", ptx[ptx.index(".entry") :])[0]
    sources: dict[str, list[str]] = collections.defaultdict(list)
    for result, product, operands in _DERIVATION.findall(entry):
        sources[result or product] += re.findall(_NAME, operands)
    reached, pending = set(), _STORE.findall(entry)
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += sources[name]
    return {int(name.rpartition("_")[2]) for name in reached if "_param_" in name}


@functools.lru_cache(maxsize=1024)
def stored_parameters(kernel: CUDADispatcher, signature: Signature) -> list[int]:
    """Return `stores_in` for a kernel. It misses a store in a function that is not inlined."""
    architecture = architecture_for(None)

    def analyse() -> list[int]:
        if loaded := kernel.overloads.get(signature):
            return sorted(stores_in(loaded.inspect_asm(architecture)))
        library = assembly.lower_as_kernel(kernel, signature, architecture).library
        return sorted(stores_in(library.get_asm_str(architecture)))

    return through_cache(
        kernel.__name__,
        ("stores", kernel, signature, architecture),
        analyse,
        lambda numbers, _: Entry({"kind": "stores", "parameters": numbers}),
        lambda entry: entry.facts["parameters"],
    )
