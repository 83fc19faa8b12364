"""What the server says of itself, in its metrics, its tenants' accounts and its log."""

import contextlib
import http.client
import itertools
import json

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.shared_server import key_of


def _get(server, path):
    with contextlib.closing(http.client.HTTPConnection(server.addresses["http"], timeout=60)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {key_of('admin')}"})
        return connection.getresponse().read().decode()


class Metrics:
    """One reading of `/metrics`."""

    def __init__(self, server):
        families = text_string_to_metric_families(_get(server, "/metrics"))
        self._samples = [sample for family in families for sample in family.samples]

    def total(self, name, **labels):
        named = [each for each in self._samples if each.name == f"tensorpier_{name}"]
        if not named:
            raise LookupError(f"the server has no metric {name}")
        return sum(each.value for each in named if labels.items() <= each.labels.items())


def outstanding(server):
    """All of these are 0 on a server at rest."""
    metrics, overview = Metrics(server), json.loads(_get(server, "/v1/overview"))
    accounts, loaded = overview["tenants"], sum(model["memory_bytes"] for model in overview["models"])
    return {
        "bytes in flight": metrics.total("bytes_in_flight"),
        "queued requests": metrics.total("queued_requests") + sum(account["queued"] for account in accounts),
        "resident tensors": sum(account["tensors"] for account in accounts),
        "uploads": sum(len(account["uploads"]) for account in accounts),
        "bytes against quotas": sum(account["memory_bytes"] for account in accounts),
        "device memory beside the models'": metrics.total("memory_bytes") - loaded,
    }


def tracebacks(server):
    parts = server.log.read_text().split("Traceback (most recent call last)")
    return [f"{before[-300:]}Traceback{after[:1500]}" for before, after in itertools.pairwise(parts)]
