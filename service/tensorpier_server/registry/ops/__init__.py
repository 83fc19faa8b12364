"""The ops that the server offers, as the engine holds them."""
