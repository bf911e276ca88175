"""Additions to the kernel language: epilogs, unrolling, inline PTX and calls into C++."""
