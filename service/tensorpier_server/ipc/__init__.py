"""What crosses between the server and its workers: messages, and tensors in shared memory."""
