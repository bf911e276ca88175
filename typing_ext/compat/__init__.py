"""This package holds every private name of numba-cuda that we use, and every patch of it."""

import sys

from numba.cuda import config

if config.ENABLE_CUDASIM:
    raise ImportError(
        "devkit's types need Numba's compiler, which NUMBA_ENABLE_CUDASIM switches off. Unset it "
        "and call devkit.launch(kernel, grid, block, ...) with DEVKIT_DEVICE=cpu instead: that "
        "runs the compiled kernel on the CPU."
    )

from numba.cuda import cgutils, types
from numba.cuda.args import ArgHint
from numba.cuda.core.base import BaseContext
from numba.cuda.core.errors import NumbaError
from numba.cuda.core.imputils import builtin_registry as lowering_registry
from numba.cuda.datamodel.manager import DataModelManager
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.extending import core_models as models
from numba.cuda.extending import register_model
from numba.cuda.np.numpy_support import from_dtype
from numba.cuda.typeconv import Conversion
from numba.cuda.typing.context import BaseContext as TypingContext
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, Signature, signature
from numba.cuda.typing.templates import builtin_registry as typing_registry
from numba.cuda.typing.typeof import typeof

from . import patches

patches.install()


def builtin_vector_class() -> type[types.Type] | tuple[()]:
    """Return the type class of cuda.float32x4 and the like, for use with `isinstance`.

    Numba loads that class with its first compile. Until then this is (), which matches nothing.
    """
    return getattr(sys.modules.get("numba.cuda.vector_types"), "VectorType", ())


__all__ = [
    "AbstractTemplate",
    "ArgHint",
    "AttributeTemplate",
    "BaseContext",
    "CUDADispatcher",
    "Conversion",
    "DataModelManager",
    "NumbaError",
    "Signature",
    "TypingContext",
    "builtin_vector_class",
    "cgutils",
    "cuda_target",
    "from_dtype",
    "lowering_registry",
    "models",
    "register_model",
    "signature",
    "typeof",
    "types",
    "typing_registry",
]
