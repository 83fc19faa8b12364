"""In process, as a real upload starts a worker of its own."""

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tensorpier_server.spec.jobs import Target
from tensorpier_server.telemetry import text_format
from tensorpier_server.telemetry.monitor import MAX_UPLOAD_NAMES, Monitor
from tensorpier_server.telemetry.series import SECONDS, Histogram
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy


def test_each_tenants_uploads_get_a_bounded_number_of_names():
    monitor = Monitor(own_host=False)
    for tenant in (Tenant("a", TenantPolicy(1, 1)), Tenant("b", TenantPolicy(1, 1))):
        for name in [*(f"{tenant.name}'s {number}" for number in range(100)), "shared"]:
            target = Target("", "", name=name, uploaded=name != "shared")
            monitor.charged(Caller(tenant, ""), target, 1.0)
            monitor.ran(Caller(tenant, ""), target, 1)
        monitor.flush()
        charges = {series.name: series.device_seconds for series in monitor.all_series(tenant)}
        assert len(charges) == MAX_UPLOAD_NAMES + 2
        assert (charges["(other uploads)"], charges["shared"]) == (100 - MAX_UPLOAD_NAMES, 1)
    assert len(monitor.batches) == 2 * (MAX_UPLOAD_NAMES + 1) + 1


def test_a_model_an_upload_and_an_op_of_one_name_are_counted_apart():
    monitor, caller = Monitor(own_host=False), Caller(Tenant("a", TenantPolicy(1, 1)), "")
    for seconds, kind in enumerate([{"is_model": True}, {"is_model": True, "uploaded": True}, {}], 1):
        monitor.charged(caller, target := Target("", "", name="topk", **kind), seconds)
        monitor.ran(caller, target, 1)
    monitor.flush()
    assert {each.kind: each.device_seconds for each in monitor.all_series(None)} == {"model": 1, "upload": 2, "op": 3}
    assert len(monitor.batches) == 3


def test_tokens_add_up_by_tenant_and_by_model():
    monitor, tenant = Monitor(own_host=False), Tenant("a", TenantPolicy(1, 1))
    chat, embedder = (Target("", "", name=name, is_model=True) for name in ("chat", "embedder"))
    monitor.used_tokens(Caller(tenant, "one"), chat, 7, 1)
    monitor.used_tokens(Caller(tenant, "two"), chat, 0, 1)
    monitor.used_tokens(Caller(tenant, "two"), embedder, 30, 0)
    assert (tenant.prompt_tokens, tenant.generated_tokens) == (37, 2)
    counts = {each.name: (each.prompt_tokens, each.generated_tokens) for each in monitor.all_series(tenant)}
    assert counts == {"chat": (7, 2), "embedder": (30, 0)}


@given(st.text(st.characters() | st.sampled_from('\\n"\n{},=')), st.lists(st.floats(0, 100), min_size=1, max_size=5))
def test_prometheus_reads_back_any_label_and_value(name, values):
    seconds = Histogram(SECONDS)
    seconds.add_each(values)
    families = [
        *text_format.counter("c", "A counter.", {(name,): values[0]}, ("target",)),
        *text_format.histogram("h", "A histogram.", {(name,): seconds}, ("target",)),
    ]
    counter, histogram = text_string_to_metric_families(b"".join(families).decode())
    *buckets, count, total = histogram.samples
    written = name.encode(errors="backslashreplace").decode()
    assert {sample.labels["target"] for sample in counter.samples + histogram.samples} == {written}
    assert (counter.samples[0].value, count.value, total.value) == (values[0], len(values), seconds.total)
    for bucket in buckets:
        assert bucket.value == sum(value <= float(bucket.labels["le"]) for value in values)
