"""Elementwise stages that fuse into any kernel."""
