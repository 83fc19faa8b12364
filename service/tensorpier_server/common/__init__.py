"""Plumbing for every process: logs, errors, sizes and memory."""
