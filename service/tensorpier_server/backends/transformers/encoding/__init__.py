"""Embedders, rerankers and text classifiers: models that give one row of values for each text."""
