"""Environment variables that are true or false."""

from collections.abc import Callable

from ...environment import Variable, parse_switch


def switch(name: str, default: bool) -> Callable[[], bool]:
    """Return a function that reads the variable as it is now."""
    return Variable(name, parse_switch, default).read
