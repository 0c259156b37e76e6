"""One reader for each whole-slide format."""
