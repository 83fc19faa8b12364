"""The ops that the server offers, as the server process holds them."""
