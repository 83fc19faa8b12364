"""Hugging Face models in the engine's process, which imports neither torch nor transformers."""
