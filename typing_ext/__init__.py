"""Teaches Numba-CUDA devkit's types. Private: programs import devkit."""

from . import access, arithmetic, construct, epilog, lanes, masks

__all__ = ["access", "arithmetic", "construct", "epilog", "lanes", "masks"]
