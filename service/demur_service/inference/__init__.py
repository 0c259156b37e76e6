"""Online inference in one worker: batching, deciding, and writing the audit log."""
