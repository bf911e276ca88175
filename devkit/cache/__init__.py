"""Keeps what one process compiles or tunes on disk for the next."""
