"""The server's side of the workers: their supervision, their memory budgets and the tensors that stay in them."""
