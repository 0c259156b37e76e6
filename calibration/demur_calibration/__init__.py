"""Scores to certificates: metrics, bounds, searches, planning and reports."""
