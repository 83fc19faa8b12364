"""The benchmark of `make bench-gpu`. It needs no network, and prints each figure beside its target for an H100."""
