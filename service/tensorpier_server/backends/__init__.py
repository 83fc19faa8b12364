"""The model runtimes. Only workers import these; `spec/backends.py` lists them."""
