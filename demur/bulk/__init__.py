"""Scoring and prediction of many images, shared by the commands and the Python API."""
