"""Reading PTX."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

Place = tuple[str, int]  # a file and a line
_KINDS = {
    "barriers": r"(bar|barrier)\.(?!warp)|mbarrier\.(try|test)_wait",
    "shuffles": r"shfl\.",
    "atomics": r"(atom|red)\.",
    "tensor_core": r"mma\.|wmma\.mma|wgmma\.mma_async|tcgen05\.mma",
    # Moving a float64, or its bits, costs no more than moving any eight bytes.
    "float64": r"(?!ld\.|st\.|mov\.|selp\.)[\w.:]*\.f64",
}
KINDS = tuple(_KINDS)
_ACCESS = re.compile(r"(ld|st)(?:\.[\w:]+)*?(?:\.v(\d))?\.[bfsu](\d+)")
_NUMBAS_OWN = re.compile(r"[/\\]numba[/\\](cuda|cpython|np)[/\\]")
_TOKEN = re.compile(
    r"^\s*\.loc\s+(\d+) (\d+)|(?:^|(?<=[;{:]))[ \t]*(?:@!?%?\w+\s+)?([a-z]\w*\.[\w.:]+)(?=[\s;])",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Instruction:
    opcode: str
    place: Place | None

    def is_a(self, kind: str) -> bool:
        return bool(re.match(_KINDS[kind], self.opcode))

    @property
    def access(self) -> tuple[str, str, int] | None:
        """The space, "load" or "store", and the bits."""
        match = _ACCESS.fullmatch(self.opcode)
        space = re.search(r"\.(global|shared|local|const|param)", self.opcode)
        if not match or (space and space[1] == "param"):
            return None
        bits = int(match[2] or 1) * int(match[3])
        return space[1] if space else "generic", "load" if match[1] == "ld" else "store", bits


def instructions(ptx: str) -> Iterator[Instruction]:
    """Numba's own code, once inlined, counts for the line that called it."""
    files, place = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)), None
    for file, line, opcode in _TOKEN.findall(re.sub(r"//.*", "", ptx)):
        if opcode:
            yield Instruction(opcode, place)
        elif int(line) and not _NUMBAS_OWN.search(files.get(file, "")):
            place = files.get(file, ""), int(line)
