"""Confidence bounds and sequential boundaries."""
