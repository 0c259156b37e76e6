"""Uploads, archives, temporary directories and the disk reserve."""
