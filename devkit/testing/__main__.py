"""`python -m devkit.testing program.py [argument ...]` runs a program inside `emulated()`."""

import argparse
import os
import runpy
import sys

from . import emulated


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m devkit.testing", description="Run a Numba-CUDA program on the CPU emulator."
    )
    parser.add_argument("program", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    options = parser.parse_args()
    if not os.path.exists(options.program):
        parser.error(f"there is no file {options.program}")
    sys.argv = [options.program, *options.arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(options.program)))
    with emulated():
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
