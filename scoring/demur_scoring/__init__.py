"""Images to scores: decoding, preprocessing, input checks, inference engines and training."""
