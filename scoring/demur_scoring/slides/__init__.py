"""Whole-slide images: reading, tissue detection, tiling, scoring and output files."""
