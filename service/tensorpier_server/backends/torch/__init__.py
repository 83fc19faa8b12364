"""Runs `torch.export` programs. Only a worker that loads one imports this."""
