"""The emulator's error."""


class EmulatorError(RuntimeError):
    """The CPU emulator cannot run a kernel, or caught it doing what a GPU leaves undefined."""

    __module__ = "devkit"
