"""Hugging Face models in the server process, which imports neither torch nor transformers."""
