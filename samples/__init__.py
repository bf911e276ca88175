"""Tutorials that run: `python -m samples.NAME`."""
