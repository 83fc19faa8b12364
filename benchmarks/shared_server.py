"""tensorpier with tenants: its config, its models, their keys and their accounts."""

import contextlib
import http.client
import json
import secrets
import tempfile
from functools import cache
from pathlib import Path

from benchmarks import minilm, servers

MINILM, SECOND_MINILM, UNCHUNKED_MINILM = "minilm", "second_minilm", "unchunked_minilm"
# The server goes on slicing for 2 s after it last saw a rival, so a tenant is alone only after sending for longer.
SECONDS_UNTIL_ALONE = 2.5
_ADMIN = "admin"


@cache
def key_of(tenant):
    return secrets.token_hex(16)


@contextlib.contextmanager
def start(weights, *arguments, keyless=False, more_tables=()):
    """Serves the tenants that `weights` names, an admin, and if `keyless` also callers without a key."""
    tables = [f'[tenants.{name}]\nkey = "{key_of(name)}"\nweight = {weight}\n' for name, weight in weights.items()]
    tables.append(f'[tenants.{_ADMIN}]\nkey = "{key_of(_ADMIN)}"\nadmin = true\n')
    if keyless:
        tables = ["allow_anonymous = true\n", "[tenants.anonymous]\n", *tables]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "tensorpier.toml")
        config.write_text("\n".join([*tables, *more_tables]))
        with servers.tensorpier("--config", config, *arguments) as server:
            yield server


@contextlib.contextmanager
def minilm_folder():
    """A model folder with the one file under three names."""
    file = minilm.download()
    with tempfile.TemporaryDirectory() as folder:
        for name in (MINILM, SECOND_MINILM, UNCHUNKED_MINILM):
            Path(folder, name, "1").mkdir(parents=True)
            Path(folder, name, "1/model.onnx").symlink_to(file)
        Path(folder, UNCHUNKED_MINILM, "config.pbtxt").write_text("max_batch_size: 0\n")
        yield folder


def usage(server):
    """Each tenant's account, by name."""
    with contextlib.closing(http.client.HTTPConnection(server.addresses["http"], timeout=60)) as connection:
        connection.request("GET", "/v1/usage", headers={"Authorization": f"Bearer {key_of(_ADMIN)}"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(f"the server would not give its accounts: {reply.read().decode()}")
        return {account["tenant"]: account for account in json.load(reply)}
