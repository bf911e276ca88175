"""Lane formats, how they promote, and the Numba types made of them."""
