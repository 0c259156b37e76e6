"""The bundled model, its certificate and its score table."""
