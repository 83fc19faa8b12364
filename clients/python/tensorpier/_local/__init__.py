"""Reaching a server on this host through its Unix socket, with the tensors in shared memory."""
