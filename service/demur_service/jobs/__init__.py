"""Calibration, exploration and slide jobs, each in its own subprocess."""
