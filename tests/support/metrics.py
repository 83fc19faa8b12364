"""A server's metrics, through Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


class Metrics:
    def __init__(self, server, key=...):
        reply = server.http("GET", "/metrics", key=key)
        assert (reply.code, reply.headers.get_content_type()) == (200, "text/plain")
        self.text = reply.body.decode()
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def matching(self, name, **labels):
        return [s for s in self.samples if s.name == f"tensorpier_{name}" and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.matching(name, **labels))

    def values_of(self, label):
        return {sample.labels[label] for sample in self.samples if label in sample.labels}


class Growth:
    """How far the counters have moved since this was made."""

    def __init__(self, server):
        self._server = server
        self._before = Metrics(server)

    def __call__(self, name="requests_total", **labels):
        return Metrics(self._server).total(name, **labels) - self._before.total(name, **labels)
