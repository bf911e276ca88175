"""What vectors and complex numbers can do in registers."""
