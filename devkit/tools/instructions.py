"""Reading the instructions of PTX, with the source line of each."""

import re
from collections.abc import Callable, Iterator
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
# A register that is copied into, or is added to itself, changes as a loop goes round.
_MOVED = re.compile(r"(?:mov\.\w+\s+|add\.\w+\s+(?=(%\w+), \1,))(%\w+),")
_TOKEN = re.compile(
    r"^\s*\.loc\s+(?P<file>\d+) (?P<line>\d+)(?:.*inlined_at (?P<by>\d+) (?P<at>\d+))?"
    r"|^(?P<function>[.\w ]*\.(?:func|entry))\b"
    r"|(?:^|(?<=[;{:]))[ \t]*(?:@!?%?\w+\s+)?(?P<opcode>[a-z]\w*\.[\w.:]+)(?=(?P<rest>[\s;][^;]*))",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Instruction:
    """`is_at_fixed_offset` marks an access to the stack frame whose address is a constant."""

    opcode: str
    place: Place | None
    is_at_fixed_offset: bool = False

    def is_a(self, kind: str) -> bool:
        return bool(re.match(_KINDS[kind], self.opcode))

    @property
    def access(self) -> tuple[str, str, int] | None:
        """The space, "load" or "store", and the bits of an access. None for anything else."""
        match = _ACCESS.fullmatch(self.opcode)
        space = re.search(r"\.(global|shared|local|const|param)", self.opcode)
        if not match or (space and space[1] == "param"):
            return None
        bits = int(match[2] or 1) * int(match[3])
        return space[1] if space else "generic", "load" if match[1] == "ld" else "store", bits


def instructions(
    ptx: str, is_users: Callable[[str], bool] = lambda file: True
) -> Iterator[Instruction]:
    """Yield the instructions. Code that is not the user's counts for the line that called it."""
    named = re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)
    files = {number: file for number, file in named if is_users(file)}
    moved = {register for _, register in _MOVED.findall(ptx)}
    place, frame = None, {"%SP", "%SPL"}  # the registers that point at fixed places of the frame
    for token in _TOKEN.finditer(re.sub(r"//.*", "", ptx)):
        if token["function"]:
            place, frame = None, {"%SP", "%SPL"}
        elif opcode := token["opcode"]:
            derived = re.fullmatch(r"\s*(%\w+), (%\w+)(, -?\d+)?", token["rest"])
            if derived and derived[2] in frame and opcode.startswith(("add.", "or.", "cvta.")):
                frame |= {derived[1]} - moved
            address = re.search(r"\[(%\w+)", token["rest"])
            yield Instruction(opcode, place, bool(address and address[1] in frame))
        else:
            for file, line in (token.group("by", "at"), token.group("file", "line")):
                if file in files and int(line):
                    place = files[file], int(line)
