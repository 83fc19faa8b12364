"""The HTTP and gRPC front ends: they decode, call the core and encode."""
