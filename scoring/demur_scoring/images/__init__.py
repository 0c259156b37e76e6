"""Image decoding and preprocessing, shared by serving, training and calibration."""
