"""One decoder for each image format."""
