"""Fourier transforms across the threads of a block."""
