"""torch modules on quantised weights. Importing this imports torch."""

from .conversion import convert
from .linear import Linear

__all__ = ["Linear", "convert"]
