"""Speaking to a server over gRPC."""
