"""The ops as targets: what the server process holds for each, and their runners in the worker."""
