"""Workflows that the command line and the jobs share."""
