"""Importing an engine when it is first used."""

import importlib
from types import ModuleType


def imported(module: str, extra: str) -> ModuleType:
    """Import a module, or raise an ImportError that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second when it finds no MPI.
        raise ImportError(
            f"this needs {module}: pip install 'numba-devkit[{extra}]' ({error})"
        ) from error
