"""TorchScript models, served as Triton's libtorch backend serves them."""
