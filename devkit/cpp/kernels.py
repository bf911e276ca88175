"""Compiles and links a C++ kernel for `devkit.launch`."""

import itertools
import re
from collections.abc import Sequence

from cuda.core import ObjectCode
from numba import cuda

from typing_ext.compat import stored
from typing_ext.language.cpp_abi import VECTOR_TEMPLATE

from ..cache.compiled import through_cache
from ..cache.store import Entry
from ..runtime.device.architecture import Architecture, architecture_for
from ..runtime.launch.parameters import Parameters
from ..runtime.launch.steps import ForeignKernel
from . import compiler, parameters
from .exported import Code, files_of


class Kernel(ForeignKernel):
    """A kernel for `devkit.launch`. It compiles again for a GPU of another architecture."""

    def __init__(
        self,
        source: str,
        name: str,
        link: Sequence[Code | compiler.Linkable],
        cc: tuple[int, int] | None,
    ) -> None:
        declarations = "".join(code.declaration for code in link if isinstance(code, Code))
        text = f"{VECTOR_TEMPLATE}{declarations}#line 1\n{source}\n{parameters.DESCRIBER}"
        self.name, self._source, self._target = (
            name,
            cuda.CUSource(text, "kernel.cu"),
            architecture_for(cc),
        )
        linked = (file for code in link for file in files_of("each item of link", code))
        self._files = list({file.data: file for file in linked}.values())
        self._built = self._build(self._target)
        self._parameters = [parameters.Declared(*p) for p in self._built.facts["parameters"]]
        self._loaded: dict[Architecture, stored.CompiledKernel] = {}

    def __repr__(self) -> str:
        return f"C++ kernel {self.name}"

    @property
    def cubin(self) -> bytes:
        """The linked machine code."""
        return self._built.data

    @property
    def ptx(self) -> str:
        """The PTX after linking, which shows what was inlined. It needs LTO-IR or C++ inputs."""
        return compiler.link(self.name, self._objects(self._target), self._target, "ptx").decode()

    def _objects(self, target: Architecture) -> list[ObjectCode]:
        symbols = self.name, parameters.describing(self.name)
        own = compiler.compile_source(self._source.data, self._source.name, target, symbols)
        return [own, *(compiler.object_code(file, target) for file in self._files)]

    def _build(self, target: Architecture) -> Entry:
        def compile_and_link() -> Entry:
            objects = self._objects(target)
            entry, described = (
                objects[0].symbol_mapping[symbol].decode()
                for symbol in (self.name, parameters.describing(self.name))
            )
            facts = {
                "kind": "C++ kernel",
                "target": "sm_" + "".join(map(str, target)),
                "entry": entry,
            }
            cubin = compiler.link(self.name, objects, target)
            return Entry(facts | {"parameters": parameters.declared_in(described)}, cubin)

        subject = self._source, self.name, self._files, target
        return through_cache(self.name, subject, compile_and_link, lambda e, _: e, lambda e: e)

    def _load(self) -> stored.CompiledKernel:
        if (target := stored.current_architecture()) not in self._loaded:
            built = self._built if target == self._target else self._build(target)
            self._loaded[target] = stored.kernel_of(built.facts["entry"], built.data)
        return self._loaded[target]

    def _values_of(self, args: Sequence[object]) -> tuple[object, ...]:
        kinds = itertools.chain(
            (declared.kind for declared in self._parameters), itertools.repeat(None)
        )
        pairs = zip(kinds, args, strict=False)
        return tuple(
            parameters.as_struct(arg) if kind == parameters.Kind.OTHER else arg
            for kind, arg in pairs
        )

    def _parameters_for(self, args: Sequence[object]) -> Parameters:
        return parameters.lay_out(self.name, self._parameters, args)


def kernel(
    source: str,
    name: str,
    *,
    link: Sequence[Code | compiler.Linkable] = (),
    cc: tuple[int, int] | None = None,
) -> Kernel:
    """Compile and link a `__global__` function. This needs no GPU.

    Args:
        source: The C++ source.
        name: The function's name, such as "scale" or "scale<float, 4>".
        link: Results of `compile`, which are declared in front of the source, and other C++
            source, LTO-IR or PTX.
        cc: The compute capability, such as (9, 0). The default is that of the current GPU.

    Returns:
        A kernel for `devkit.launch`, which checks its arguments against the C++ signature.

    Raises:
        CompileError: The source does not compile or link.
        TypeError: `source` is no string, or an item of `link` is no code.
        ValueError: `name` cannot name a function, or `cc` is not supported.

    Example:
        >>> fill = dk.cpp.kernel("__global__ void fill(float* x) { x[threadIdx.x] = 1; }", "fill")
        >>> dk.launch(fill, 1, 32, np.zeros(32, np.float32))
    """
    if not isinstance(name, str) or not re.fullmatch(
        r"[A-Za-z_][\w:<>, *-]{0,1023}", name, re.ASCII
    ):
        raise ValueError(f"name must name a C++ function, not {name!r:.80}")
    link = link if isinstance(link, (list, tuple)) else [link]
    return Kernel(compiler.require_source("source", source), name, link, cc)
