"""Counts what the server does, for /metrics and the live view."""
