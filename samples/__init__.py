"""A course in numbered steps. Run one with `python -m samples.01_vector_loads`."""
