"""The names of uploads that have a lease, as a resident tensor has, and that end with the server."""

import re
import secrets

is_leased_name = re.compile(r"leased-[0-9a-f]{32}").fullmatch


def new_leased_name() -> str:
    return f"leased-{secrets.token_hex(16)}"
