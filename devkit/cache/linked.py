"""The contents of a file that a kernel links, and of the headers that it includes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from typing_ext.compat import dependencies

from .origins import Uncacheable

LinkedFile: TypeAlias = str | dependencies.LinkableCode
_INCLUDE = re.compile(rb'^\s*#\s*include\s*(?:["<]([^">\n]+)[">])?', re.MULTILINE)


def _headers(source: bytes, folder: Path, seen: set[Path]) -> Iterator[bytes]:
    """Yield the text of each header under a source. One that is not found is the toolkit's."""
    for name in _INCLUDE.findall(source):
        if not name:
            raise Uncacheable("a macro names an included file")
        for place in (str(folder), ".", *dependencies.include_paths()):
            header = Path(place, name.decode()).resolve()
            if header not in seen and header.is_file():
                seen.add(header)
                yield (text := header.read_bytes())
                yield from _headers(text, header.parent, seen)


def contents(file: LinkedFile) -> tuple[object, ...]:
    """Return a linked file's kind and bytes, followed by the bytes of its headers."""
    try:
        if isinstance(file, str):
            kind, data, name = Path(file).suffix[1:], Path(file).read_bytes(), file
        else:
            kind, data, name = str(file.kind), file.data, file.name
            # A kernel with any of these is never stored, and must not find the entry of its twin.
            if file.setup_callback or file.teardown_callback or file.nrt:
                return kind, None
        data = data.encode() if isinstance(data, str) else bytes(data)
        return kind, data, *(_headers(data, Path(name).parent, set()) if kind == "cu" else ())
    except (OSError, AttributeError) as error:  # The compile will report it.
        raise Uncacheable(str(error)) from None
