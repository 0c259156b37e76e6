"""The HTML report of a certificate, and guarantees as text."""
