"""In process, as a real upload starts a worker of its own."""

from tensorpier_server.spec.jobs import Target
from tensorpier_server.telemetry.monitor import MAX_UPLOAD_NAMES, Monitor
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
