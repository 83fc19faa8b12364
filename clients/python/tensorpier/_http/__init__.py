"""Speaking to a server over HTTP."""
