"""A repeated call with no Python in it, built with llvmlite so that no C compiler is needed."""
