"""The same `model.py` files on Triton and on tensorpier: their replies, and their speed."""
