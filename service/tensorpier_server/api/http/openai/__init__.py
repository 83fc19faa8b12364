"""OpenAI's routes, and Cohere's for reranking, as calls of Hugging Face models."""
