"""Monitoring of served guarantees: audit sampling, review, the sequential test and drift."""
