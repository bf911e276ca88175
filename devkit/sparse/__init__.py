"""Products of a sparse matrix with a vector or a dense matrix, with prologs and an epilog."""

from .matrices import CSR, DIA, matrix
from .product import matmul

__all__ = ["CSR", "DIA", "matmul", "matrix"]
