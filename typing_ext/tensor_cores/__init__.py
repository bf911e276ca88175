"""Tiles, accumulators, wgmma and tensor maps."""
