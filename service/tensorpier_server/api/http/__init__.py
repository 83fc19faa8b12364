"""A front end's HTTP server."""
