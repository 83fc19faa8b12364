"""Torch modules that run on the server. Only `modules` may be imported without torch and onnxscript."""
