"""What one process compiles or tunes, kept on disk for the next."""
