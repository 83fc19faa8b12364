"""What the server keeps on disk across restarts, in `state_dir`."""
