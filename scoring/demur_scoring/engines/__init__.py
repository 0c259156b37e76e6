"""Inference engines: OpenVINO on a CPU, torch on CUDA, and batching across processes."""
