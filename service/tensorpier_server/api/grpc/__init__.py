"""A front end's gRPC server."""
