"""The worker process, which owns a device and runs batches on it."""
