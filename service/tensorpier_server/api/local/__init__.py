"""The front end for SDK clients on the server's own host: a Unix socket, and tensors in shared memory."""
