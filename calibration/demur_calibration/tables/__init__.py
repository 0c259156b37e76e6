"""Readers and writers of score tables and label tables."""
