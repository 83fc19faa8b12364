"""A simulated accelerator behind the real front end, engine and worker loop."""
