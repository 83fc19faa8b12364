"""The worker process, its supervisor and the memory they share."""
