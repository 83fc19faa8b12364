"""Single ops that clients call by name or number."""
