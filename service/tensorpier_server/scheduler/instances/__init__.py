"""Python models, each of which has its own queue, and runs in processes of its own: its instances."""
