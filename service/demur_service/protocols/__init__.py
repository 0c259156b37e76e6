"""Encoders and decoders for DICOM, FHIR and the Open Inference Protocol."""
