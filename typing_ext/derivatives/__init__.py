"""The rules by which code is differentiated. They load when the first derivative is asked for."""
