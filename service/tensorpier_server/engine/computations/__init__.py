"""Computations: graphs of models and ops that run in one call."""
