"""The HTTP and gRPC doors: they decode, call the core and encode."""
