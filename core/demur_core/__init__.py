"""Definitions shared by calibration, scoring and the service: errors, scores and base models."""
