"""The HTTP service: API, inference, jobs, monitoring and storage."""
