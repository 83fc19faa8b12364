"""Runs the requests of Hugging Face models: text in, jobs to the scheduler, text or vectors out."""
