"""The model directory: its configuration, fingerprint and reference outputs."""
