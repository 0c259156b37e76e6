"""Monitoring of a deployed certificate: a sequential test of its targets, and drift detection."""
