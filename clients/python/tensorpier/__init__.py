"""The Python SDK for a tensorpier server."""
