"""DICOMweb and Structured Reports."""
