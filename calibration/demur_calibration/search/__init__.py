"""Threshold searches of the default method. docs/guarantees.md has the proofs."""
