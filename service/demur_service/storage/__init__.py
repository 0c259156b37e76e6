"""Persistent state on SQLite or PostgreSQL. All SQL of the service is in this package."""
