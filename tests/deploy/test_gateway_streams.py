"""The gateway passes each response on as it comes, and a hang-up back."""

import pytest

from tests.deploy.programs import Program, new_host
from tests.deploy.test_gateway import gateway_to
from tests.support.server import COMMAND, wait_until
from tests.support.streaming_models import events_from, log_lines, write_all

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    host, models = new_host(), write_all(tmp_path_factory.mktemp("models"))
    with Program([*COMMAND, f"--host={host}", f"--models={models}", "--allow-anonymous"], host) as replica:
        replica.wait_for()
        with gateway_to([host, host]) as running:
            yield running.wait_for()


@pytest.mark.parametrize("way", ["events", "http", "grpc"])
def test_a_response_passes_before_the_next_is_made(gateway, tmp_path, way):
    gate, log = tmp_path / "gate", tmp_path / "log"
    gate.touch()
    options = {"gate": str(gate), "log": str(log), "pause": 0.005}
    if way == "events":
        with events_from(gateway.address("http"), {"count": -1, **options}) as events:
            assert next(events)["number"] == 0
    else:
        with gateway.client(way) as pier:
            assert next(pier.stream("count", {"count": [-1]}, parameters=options))["number"] == 0
    gate.unlink()
    wait_until(lambda: "ended" in log_lines(log))
