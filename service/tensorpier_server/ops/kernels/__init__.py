"""Loops that numba compiles: how they are declared, compiled, cached and spread over threads."""
