"""Installing the bridge as soon as both packages are imported, in either order."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_THEIRS = "numba_cuda_mlir.cuda"


def _install() -> None:
    importlib.import_module(".patches", __package__).install()


class _Watcher:
    """An import finder that lets the usual loader run `_THEIRS`, and then installs the bridge."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _THEIRS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                _install()

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def install_with_the_compiler() -> None:
    if _THEIRS in sys.modules:
        _install()
    else:
        sys.meta_path.insert(0, _Watcher())
