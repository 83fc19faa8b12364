"""Python models share their instances and the device fairly, and their calls are their callers'."""

import itertools
import json
import threading
import time

import pytest

from tensorpier import OdlaStatus
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.python_models import BATCHED, DECOUPLED, ON_DEVICE, TENSORS, flat, row, write
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

ON_HOST = "instance_group [{kind: KIND_CPU}]\n"
ACROSS = 'parameters {key: "batch_across_tenants" value {string_value: "true"}}\n'
# Each response says who shared its batch, and when that ran. A request takes 10 ms, or as many seconds as it says.
_WORKS = """
def execute(self, requests):
    began, values = time.monotonic(), [x_of(request).ravel().tolist() for request in requests]
    time.sleep(sum(each[1] if len(each) > 1 else 0.01 for each in values))
    batch = {"senders": [each[0] for each in values], "began": began, "ended": time.monotonic(), "pid": os.getpid()}
    return [reply(x_of(request), note=np.array([json.dumps(batch)], object)) for request in requests]
"""
_CALLS = """
def execute(self, requests):
    return [call(CALLEE, x_of(request).ravel()).exec() for request in requests]
"""
_STREAMS = """
def execute(self, requests):
    count, width = x_of(requests[0]).astype(int)
    sender = requests[0].get_response_sender()
    for number in range(count):
        if not sender.is_cancelled():
            sender.send(reply(np.full(width, number)))
    sender.send(flags=FINAL)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("sharing")
    folder = home / "models"
    write(folder, "batched", _WORKS, BATCHED + ON_HOST)
    write(folder, "across", _WORKS, BATCHED + ON_HOST + ACROSS)
    write(folder, "pair", _WORKS, TENSORS + "instance_group [{kind: KIND_CPU count: 2}]")
    write(folder, "device", _WORKS, TENSORS + ON_DEVICE)
    write(folder, "auto", _WORKS)
    write(folder, "calls_host", _CALLS.replace("CALLEE", "'pair'"), TENSORS + ON_DEVICE)
    write(folder, "calls_device", _CALLS.replace("CALLEE", "'device'"), BATCHED + ON_HOST + ACROSS)
    write(folder, "streams", _STREAMS, DECOUPLED + ON_DEVICE)
    tenants = {
        "admin": {"admin": True},
        "one": {},
        "two": {},
        "heavy": {"weight": 3},
        "barred": {"models": ["calls_*"]},
    }
    with KeyedServer(home, tenants, models=folder, device="torch-cpu") as running:
        yield running


@pytest.fixture(scope="module")
def piers(server):
    clients = {name: server.tenant(name, "http", retries=0) for name in ("one", "two", "heavy", "barred")}
    yield clients
    for client in clients.values():
        client.close()


@pytest.fixture
def flood(threads):
    """Keeps some requests in flight until the test ends, and returns the list that their batches go into."""
    stop, floods = threading.Event(), []

    def start(pier, model, inputs, callers):
        batches = []

        def call():
            while not stop.is_set():
                batches.append(batch_of(pier.infer(model, inputs)))

        floods.extend(threads.submit(call) for _ in range(callers))
        return batches

    yield start
    stop.set()
    for each in floods:
        each.result()


def batch_of(outputs):
    return json.loads(outputs["note"].item())


def test_a_flood_puts_few_requests_before_another_tenants(server, piers, flood):
    """Counted in requests of equal cost: with its own, it waits for no more than five."""
    flooded = flood(piers["one"], "batched", row(1), 32)
    wait_until(lambda: len(flooded) > 64)
    ahead = []
    for _ in range(21):
        sent = time.monotonic()
        own = batch_of(piers["two"].infer("batched", row(2)))
        assert own["senders"] == [2]
        ahead.append((sent, own["began"]))
    wait_until(lambda: flooded[-1]["began"] > ahead[-1][1])
    counts = sorted(sum(each["ended"] > sent and each["began"] < began for each in flooded) for sent, began in ahead)
    assert counts[len(counts) // 2] <= 4
    assert max(len(each["senders"]) for each in flooded) > 1


def test_tenants_share_a_batch_only_with_batch_across_tenants(piers, flood):
    batches = flood(piers["one"], "across", row(1), 8)
    flood(piers["two"], "across", row(2), 8)
    wait_until(lambda: any(set(each["senders"]) == {1, 2} for each in batches))


def test_instances_run_side_by_side_and_are_not_billed(piers, threads):
    before = usage(piers["one"])["device_seconds"]
    first, second = threads.map(lambda _: batch_of(piers["one"].infer("pair", flat(1, 0.5))), range(2))
    assert first["pid"] != second["pid"]
    assert first["began"] < second["ended"]
    assert second["began"] < first["ended"]
    assert usage(piers["one"])["device_seconds"] == before


def test_models_on_the_device_take_turns_by_weight(piers, flood):
    before = usage(piers["heavy"])["device_seconds"]
    light, heavy = flood(piers["one"], "device", flat(1), 4), flood(piers["heavy"], "auto", flat(3), 4)
    wait_until(lambda: len(light) >= 40)
    light, heavy = list(light), list(heavy)
    runs = sorted((each["began"], each["ended"]) for each in light + heavy)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(runs))
    seconds = [sum(each["ended"] - each["began"] for each in own) for own in (heavy, light)]
    assert 2 < seconds[0] / seconds[1] < 4.5
    assert usage(piers["heavy"])["device_seconds"] - before >= seconds[0]


def test_a_model_gives_up_its_turn_while_it_waits_for_another(piers, threads):
    before = usage(piers["one"])["device_seconds"]
    waiting = threads.submit(piers["one"].infer, "calls_host", flat(1, 0.9))
    calls = 0
    while not waiting.done():
        calls += bool(piers["two"].infer("device", flat(2, 0)))
    waiting.result()
    assert calls > 3
    assert usage(piers["one"])["device_seconds"] - before < 0.45


def test_calls_have_their_callers_rights_deadline_and_bill(piers, threads):
    before = {name: usage(pier)["device_seconds"] for name, pier in piers.items()}
    allowed = [threads.submit(piers["one"].infer, "calls_device", row(1, 0.02)) for _ in range(8)]
    barred = [
        threads.submit(refusal, OdlaStatus.FAILURE, piers["barred"].infer, "calls_device", row(1, 0)) for _ in range(8)
    ]
    assert all("may not use model 'device'" in each.result() for each in barred)
    assert all(each.result().device_seconds >= 0.02 for each in allowed)
    assert usage(piers["one"])["device_seconds"] - before["one"] >= 8 * 0.02
    assert usage(piers["barred"])["device_seconds"] == before["barred"]
    refusal(OdlaStatus.TIMEOUT, piers["two"].infer, "calls_device", row(1, 0.8), timeout=0.1)
    assert piers["two"].infer("calls_device", row(1, 0))["y"].tolist() == [1, 0]


def test_a_reader_that_stays_behind_holds_neither_the_instance_nor_the_device(piers):
    stalled = piers["one"].stream("streams", flat(100, 100_000))
    assert next(stalled)["y"][0] == 0
    piers["two"].infer("device", flat(2))
    assert len(list(piers["two"].stream("streams", flat(3, 1)))) == 3
    assert [each["y"][0] for each in stalled] == list(range(1, 100))
