"""The hardware that a worker drives."""
