"""A kernel's `print`, which Numba lowers to a call of `vprintf`."""

import ctypes
import re

_Argument = ctypes.c_int64 | ctypes.c_uint64 | ctypes.c_int32 | ctypes.c_double | ctypes.c_char_p
_ARGUMENTS: dict[str, type[_Argument]] = {
    "lld": ctypes.c_int64,
    "llu": ctypes.c_uint64,
    "d": ctypes.c_int32,
    "f": ctypes.c_double,
    "s": ctypes.c_char_p,
}
_CONVERSION = re.compile(rf"%%|%(\+?)({'|'.join(_ARGUMENTS)})")


def print_call(template_address: int, address: int) -> int:
    """Print for one call, whose arguments lie at `address`, and count its conversions."""

    def argument(match: re.Match[str]) -> str:
        nonlocal address
        if not match[2]:
            return "%"
        kind = _ARGUMENTS[match[2]]
        address += -address % ctypes.sizeof(kind)
        value = kind.from_address(address).value
        address += ctypes.sizeof(kind)
        if isinstance(value, bytes):
            return value.decode()
        return format(value, match[1] + "f" * (match[2] == "f"))

    text, count = _CONVERSION.subn(argument, ctypes.string_at(template_address).decode())
    print(text, end="")
    return count
