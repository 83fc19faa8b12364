"""Runs ONNX's operators, alone or as consecutive steps of a computation."""
