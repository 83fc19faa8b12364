"""A real server whose tenants have keys."""

import json

import pytest

import tensorpier
from tests.support.server import Server

MIB = 2**20


def key_of(tenant):
    return f"the-secret-key-of-{tenant}"


def refusal(status, call, *arguments, **options):
    """The text of the error, of this status, that the call must raise."""
    with pytest.raises(tensorpier.OdlaError) as raised:
        call(*arguments, **options)
    assert raised.value.status is status, raised.value
    return str(raised.value)


def usage(pier):
    (own,) = pier.usage()
    return own


class KeyedServer(Server):
    """`tenants` gives each tenant's settings but its key. The config file goes into `folder`."""

    def __init__(self, folder, tenants, *flags, **settings):
        lines = _assignments(settings)
        for name, own in tenants.items():
            lines += [f"[tenants.{json.dumps(name)}]", *_assignments({"key": key_of(name), **own})]
        config = folder / "config.toml"
        config.write_text("\n".join(lines))
        super().__init__("--config", config, *flags)
        self.key = key_of(next(iter(tenants)))

    def tenant(self, name, /, door="grpc", kind=tensorpier.Client, **options):
        return kind(self.url(door), key_of(name), **options)


def _assignments(settings):
    return [f"{name} = {json.dumps(value, default=str)}" for name, value in settings.items()]
