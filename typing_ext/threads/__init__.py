"""Moving and combining values between threads."""
