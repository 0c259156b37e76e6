"""Training a model on labelled images."""
