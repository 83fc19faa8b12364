"""The tasks of `pipelines.py`, and the decoding of their files."""
