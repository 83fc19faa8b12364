"""Hugging Face models, on the model code of the transformers library."""
