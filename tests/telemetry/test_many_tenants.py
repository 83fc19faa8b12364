"""With 1,000 tenants, /metrics stays small and its sums stay true, and every long list is whole and in order."""

import collections
import contextlib
import gzip
import http.client
import json

import pytest

from tensorpier_server.telemetry import metrics
from tests.support import onnx_models
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.metrics import Metrics
from tests.support.stock_client import StockClient

pytestmark = pytest.mark.slow

TENANTS = [f"tenant-{number}" for number in range(1000)]
MODELS = sorted(f"model-{number}" for number in range(80))
MODELS_EACH = 5
BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]})


def models_of(tenant):
    first = TENANTS.index(tenant) * MODELS_EACH
    return [MODELS[(first + offset) % len(MODELS)] for offset in range(MODELS_EACH)]


def call_their_models(server, tenants):
    with contextlib.closing(http.client.HTTPConnection(server.address("http"), timeout=60)) as connection:
        for tenant in tenants:
            for model in models_of(tenant):
                headers = {"Authorization": f"Bearer {key_of(tenant)}"}
                connection.request("POST", f"/v2/models/{model}/infer", BODY, headers)
                assert b"outputs" in connection.getresponse().read()


def by_series(scrape):
    return {(sample.name, *sorted(sample.labels.items())): sample.value for sample in scrape.samples}


def sums(scrape, name, label):
    totals = collections.Counter()
    for sample in scrape.matching(name):
        if sample.labels["target"] != "(none)":
            totals[sample.labels[label]] += sample.value
    return totals


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Each tenant has called each of its models once. `scrapes` are from part of the way, and from the end."""
    folder = tmp_path_factory.mktemp("crowded")
    for name in MODELS:
        onnx_models.save(onnx_models.scale(2), folder / "models" / f"{name}.onnx")
    with KeyedServer(folder, {"operator": {"admin": True}} | {name: {} for name in TENANTS}, models="models") as server:
        server.scrapes = []
        for tenants in (TENANTS[:20], TENANTS[20:900], TENANTS[900:]):
            call_their_models(server, tenants)
            server.scrapes.append(Metrics(server))
        yield server


def test_a_few_tenants_have_every_series(crowded):
    pairs = {(s.labels["tenant"], s.labels["target"]) for s in crowded.scrapes[0].matching("request_seconds_count")}
    assert pairs == {(tenant, model) for tenant in TENANTS[:20] for model in models_of(tenant)}


def test_the_series_are_bounded(crowded):
    scrape = crowded.scrapes[-1]
    assert len(scrape.text) < 4e6
    assert len(by_series(scrape)) == len(scrape.samples)
    assert len(scrape.matching("queue_seconds_count")) == metrics.MAX_TIMED_PAIRS + metrics.MAX_POOLED_TARGETS + 1
    counted = [sample for sample in scrape.matching("requests_total") if sample.labels["target"] in MODELS]
    assert len(counted) == metrics.MAX_COUNTED_PAIRS


def test_sums_are_true(crowded):
    scrape, calls = crowded.scrapes[-1], collections.Counter(model for each in TENANTS for model in models_of(each))
    assert sums(scrape, "requests_total", "tenant") == dict.fromkeys(TENANTS, MODELS_EACH)
    charged = {used["tenant"]: used["device_seconds"] for used in crowded.http("GET", "/v1/usage").json()[1:]}
    assert sums(scrape, "device_seconds_total", "tenant") == pytest.approx(charged)
    for name in ("request_seconds", "queue_seconds"):
        assert scrape.total(f"{name}_count") == scrape.total(f"{name}_bucket", le="+Inf") == calls.total()
    pooled = {sample.labels["target"] for sample in scrape.matching("queue_seconds_count", tenant="(other tenants)")}
    for model in pooled - {"(other targets)"}:
        assert scrape.total("queue_seconds_count", target=model) == calls[model]
    assert sums(scrape, "batch_size_count", "target") == calls


def test_no_counter_falls_or_vanishes(crowded):
    first, second, third = map(by_series, crowded.scrapes)
    for before, after in ((first, second), (second, third)):
        for series, value in before.items():
            if series[0].endswith(("_total", "_bucket", "_count", "_sum")):
                assert after[series] >= value, series


def test_a_late_tenant_sees_all_of_its_own_series(crowded):
    own = Metrics(crowded, key_of(TENANTS[-1]))
    assert own.values_of("tenant") == {TENANTS[-1]}
    for name in ("requests_total", "request_seconds_count"):
        assert sums(own, name, "target") == dict.fromkeys(models_of(TENANTS[-1]), 1)


def test_concurrent_scrapes_keep_tenants_apart_and_miss_no_request(crowded, threads):
    def request_then_scrape(position):
        viewer, tenant = "operator" if position % 2 else TENANTS[position], TENANTS[position]
        crowded.http("POST", "/v2/models/absent/infer", BODY, key=key_of(tenant))
        reply = crowded.http("GET", "/metrics", headers={"Accept-Encoding": "gzip"}, key=key_of(viewer))
        assert reply.headers["content-encoding"] == "gzip"
        text = gzip.decompress(reply.body).decode()
        assert f'target="(unknown)",tenant="{tenant}"}} 1.0\n' in text
        assert (TENANTS[-1] in text) == (viewer == "operator")

    list(threads.map(request_then_scrape, range(32)))


def test_long_lists_are_whole_and_in_order(crowded, door):
    with crowded.tenant("operator", door) as pier:
        usage, overview, index = pier.usage(), pier.overview(), pier.models()
    for listed in (usage, overview["tenants"], overview["callers"]):
        assert [each["tenant"] for each in listed] == ["operator", *TENANTS]
    assert [each["name"] for each in index] == [each["name"] for each in overview["models"]] == MODELS
    assert sum(each["requests"] for each in overview["targets"] if each["name"] in MODELS) == len(TENANTS) * MODELS_EACH

    statistics = StockClient(crowded, door, f"Bearer {crowded.key}").document("get_inference_statistics")["model_stats"]
    assert [each["name"] for each in statistics] == MODELS
    assert sum(int(each["inference_count"]) for each in statistics) == len(TENANTS) * MODELS_EACH
