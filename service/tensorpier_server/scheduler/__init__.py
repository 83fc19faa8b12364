"""Decides which requests run next, in which batch and on which device."""
