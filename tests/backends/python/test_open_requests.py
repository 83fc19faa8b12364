"""Requests that stay open after `execute`, and sequences: their order, their limits, and whose calls are whose."""

import pytest

from tensorpier import OdlaStatus
from tensorpier_server.scheduler.instances.scheduler import MAX_OPEN
from tests.support.keyed_server import KeyedServer, key_of, refusal
from tests.support.python_models import DOUBLES, TENSORS, row, write
from tests.support.server import wait_until
from tests.support.stock_stream import StockStream

pytestmark = pytest.mark.slow

MAX_RUN_SECONDS = 3
ROWS = TENSORS + "max_batch_size: 4\n"
STREAMS = ROWS + "model_transaction_policy {decoupled: true}\n"
SEQUENCES = "sequence_batching {max_sequence_idle_microseconds: 60000000 oldest {}}\n"
ONE_SLOT = TENSORS + "max_batch_size: 1 sequence_batching {max_sequence_idle_microseconds: 500000}"
RAISE, HOLD = -1, -2

_SUMS = f"""
sums = {{}}

def execute(self, requests):
    codes = [x_of(request).item() for request in requests]
    while {HOLD} in codes and not requests[0].is_cancelled():
        print("sums is held")
        time.sleep(0.05)
    if {RAISE} in codes:
        raise ValueError("a bad input")
    for request in requests:
        before = 0 if request.flags() & 1 else self.sums[request.correlation_id()]
        self.sums[request.correlation_id()] = before + x_of(request)
    return [reply(self.sums[request.correlation_id()]) for request in requests]
"""
# It adds to sequence 7 of `sums`, or else holds the request open until the test opens the gate.
_WORKER = """
def start(self):
    import queue
    self.work = queue.Queue()
    threading.Thread(target=self.serve, daemon=True).start()

def serve(self):
    while True:
        sender, x = self.work.get()
        if x.item():
            sender.send(call("sums", x * 1, correlation_id=7).exec(), FINAL)
        else:
            threading.Thread(target=self.hold, args=(sender,)).start()

def hold(self, sender):
    print("NAME holds one")
    while not (os.path.exists("GATE") or sender.is_cancelled()):
        time.sleep(0.01)
    sender.send(reply([[0]]), FINAL)

def execute(self, requests):
    if not hasattr(self, "work"):
        self.start()
    for request in requests:
        self.work.put((request.get_response_sender(), x_of(request)))
"""
_STARTS_EARLY = "\ndef initialize(self, args):\n    self.start()\n"
_CALLS_LATE = """
def execute(self, requests):
    if x_of(requests[0]).item():
        threading.Thread(target=self.report).start()
        requests[0].get_response_sender().send(flags=FINAL)
    else:
        self.sender = requests[0].get_response_sender()

def report(self):
    while not hasattr(self, "sender"):
        time.sleep(0.01)
    self.sender.send(reply([[call("sums", np.float32([[1]]), correlation_id=7).exec().has_error()]]), FINAL)
"""
_SPEAKS = """
def speak(self, request):
    sender, count = request.get_response_sender(), int(x_of(request).item())
    for number in range(count):
        sender.send(reply(np.full((1, 2000), number)), FINAL * (number == count - 1))
    if not count:
        sender.send(flags=FINAL)

def execute(self, requests):
    self.speak(requests[0])
"""
_SPEAKS_AT_THE_END = """
kept = []

def execute(self, requests):
    self.kept.append(requests[0])
    while requests[0].flags() & 2 and self.kept:
        self.speak(self.kept.pop(0))
"""
_KEEPS_ITS_SENDER = """
senders = {}

def execute(self, requests):
    for request in requests:
        key = request.correlation_id()
        if request.flags() & 1:
            self.senders[key] = request.get_response_sender()
        else:
            request.get_response_sender().send(flags=FINAL)
        if x_of(request).item() < 0:
            os.abort()
        self.senders[key].send(reply(x_of(request)))
        if request.flags() & 2:
            self.senders.pop(key).send(flags=FINAL)
"""
_SENDS_UNDER_A_LOCK = """
lock = threading.Lock()

def send(self, sender, count):
    with self.lock:
        for number in range(count):
            sender.send(reply(np.full((1, 100_000), number)))
    sender.send(flags=FINAL)

def execute(self, requests):
    threading.Thread(target=self.send, args=(requests[0].get_response_sender(), int(x_of(requests[0]).item()))).start()
"""
_TICKS = """
senders = []

def initialize(self, args):
    threading.Thread(target=self.tick, daemon=True).start()

def tick(self):
    while True:
        time.sleep(0.5)
        for sender in self.senders:
            sender.send(reply([[0]]))

def execute(self, requests):
    if x_of(requests[0]).item():
        requests[0].get_response_sender().send(reply([[len(self.senders)]]), FINAL)
    else:
        self.senders.append(requests[0].get_response_sender())
"""
_TAKES_LONG = """
def execute(self, requests):
    sender = requests[0].get_response_sender()
    for number in range(int(x_of(requests[0]).item())):
        time.sleep(0.25)
        sender.send(reply([[number]]))
    sender.send(flags=FINAL)
"""
_TELLS_FLAGS = """
def execute(self, requests):
    return [reply(10 * x_of(request)[:, :1] + request.flags()) for request in requests]
"""
ENSEMBLES = {
    "heard": ["keeps", "doubles"],
    "spoken": ["speaks_late", "doubles"],
    "flags_twice": ["flags", "flags"],
    "flags_of_each": ["speaks", "flags"],
    "nested": ["flags_of_each", "flags_twice"],
}


def write_ensemble(folder, name, models):
    values = ["x", *(f"v{at}" for at in range(len(models) - 1)), "y"]
    steps = "".join(
        f'step {{model_name: "{model}" input_map {{key: "x" value: "{values[at]}"}} '
        f'output_map {{key: "y" value: "{values[at + 1]}"}}}}'
        for at, model in enumerate(models)
    )
    tensors = 'input {name: "x" data_type: TYPE_FP32 dims: -1} output {name: "y" data_type: TYPE_FP32 dims: -1}'
    (folder / name).mkdir()
    config = f'platform: "ensemble" max_batch_size: 4 {tensors} ensemble_scheduling {{{steps}}}'
    (folder / name / "config.pbtxt").write_text(config)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("open")


@pytest.fixture(scope="module")
def server(home):
    folder = home / "models"
    write(folder, "sums", _SUMS, ROWS + SEQUENCES)
    for name, methods in (("early_worker", _WORKER + _STARTS_EARLY), ("lazy_worker", _WORKER)):
        write(folder, name, methods.replace("NAME", name).replace("GATE", str(home / name)), STREAMS)
    write(folder, "calls_late", _CALLS_LATE, STREAMS)
    write(folder, "speaks", _SPEAKS, STREAMS)
    write(folder, "speaks_at_once", _SPEAKS, STREAMS + SEQUENCES)
    write(folder, "speaks_late", _SPEAKS + _SPEAKS_AT_THE_END, STREAMS + SEQUENCES)
    write(folder, "keeps", _KEEPS_ITS_SENDER, STREAMS + SEQUENCES)
    write(folder, "locked", _SENDS_UNDER_A_LOCK, STREAMS)
    write(folder, "ticks", _TICKS, STREAMS)
    write(folder, "long", _TAKES_LONG, STREAMS)
    write(folder, "flags", _TELLS_FLAGS, ROWS + SEQUENCES)
    write(folder, "doubles", DOUBLES, ROWS)
    for name in ("left", "right"):
        write(folder, name, DOUBLES, ONE_SLOT)
    for name, models in ENSEMBLES.items():
        write_ensemble(folder, name, models)
    tenants = {"a": {"admin": True}, "b": {}}
    # Responses pass through more hands where the front ends have processes of their own.
    with KeyedServer(home, tenants, models=folder, frontends=2, max_run_seconds=MAX_RUN_SECONDS) as running:
        yield running


@pytest.fixture
def a(server):
    with server.tenant("a", "http", retries=0) as pier:
        yield pier


@pytest.fixture
def b(server):
    with server.tenant("b", "http", retries=0) as pier:
        yield pier


@pytest.fixture
def stream(server):
    with StockStream(server, authorization=f"Bearer {key_of('a')}") as opened:
        yield opened


def firsts(responses):
    return [each["y"][0, 0] for each in responses]


def send_sequence(stream, model, *values):
    for at, value in enumerate(values):
        flags = {"sequence_id": 5, "sequence_start": at == 0, "sequence_end": at == len(values) - 1}
        stream.send(model, row(value), request_id=str(at), **flags)


def received(stream, count):
    replies = [stream.reply() for _ in range(count)]
    return [(int(each.get_response().id), each.as_numpy("y")[0, 0]) for each in replies]


@pytest.mark.parametrize("model", ["early_worker", "lazy_worker"])
def test_a_shared_threads_call_is_never_another_tenants(server, home, a, b, threads, model):
    with a.sequence("sums", id=7) as of_a, b.sequence("sums", id=7) as of_b:
        of_a.infer(row(1000))
        of_b.infer(row(10))
        held = threads.submit(lambda: firsts(a.stream(model, row(0))))
        wait_until(lambda: f"{model} holds one" in server.log())
        calling = threads.submit(lambda: firsts(b.stream(model, row(1))))
        wait_until(lambda: calling.done() or server.status()["queued"])
        (home / model).touch()
        assert (held.result(), calling.result()) == ([0], [11])
        assert of_a.infer(row(0))["y"] == 1000


def test_a_call_after_its_requests_end_is_not_the_next_tenants(a, b):
    with b.sequence("sums", id=7) as sequence:
        sequence.infer(row(10))
        assert firsts(a.stream("calls_late", row(1))) == []
        assert firsts(b.stream("calls_late", row(0))) == [True]
        assert sequence.infer(row(0))["y"] == 10


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize(("model", "factor"), [("speaks_at_once", 1), ("speaks_late", 1), ("spoken", 2)])
def test_a_sequences_responses_keep_their_order_on_a_stream(stream, model, factor, count):
    send_sequence(stream, model, count, count, count)
    assert received(stream, 3 * count) == [(at, factor * number) for at in range(3) for number in range(count)]


@pytest.mark.parametrize(("model", "factor"), [("keeps", 1), ("heard", 2)])
def test_a_model_may_answer_a_whole_sequence_through_its_first_sender(stream, model, factor):
    send_sequence(stream, model, 1, 2, 3)
    assert received(stream, 3) == [(0, factor * number) for number in (1, 2, 3)]


def test_a_sequence_whose_first_request_is_open_is_lost_with_its_instance(a):
    with a.sequence("keeps") as sequence:
        first = sequence.stream(row(1))
        assert next(first)["y"] == 1
        with a.sequence("keeps") as other:
            refusal(OdlaStatus.PARTITION_RESET, lambda: list(other.stream(row(-1))))
        refusal(OdlaStatus.PARTITION_RESET, next, first)
        assert "is lost" in refusal(OdlaStatus.PARTITION_RESET, lambda: list(sequence.stream(row(2))))


def test_a_sender_that_waits_for_its_reader_under_a_lock_holds_up_nobody(a, b):
    stalled = a.stream("locked", row(100))
    next(stalled)
    assert firsts(b.stream("locked", row(2))) == [0, 1]
    assert firsts(stalled) == list(range(1, 100))


def test_one_tenants_open_requests_leave_room_for_anothers(server, b, stream):
    with StockStream(server, authorization=f"Bearer {key_of('a')}") as second:
        for _ in range(MAX_OPEN // 2 + 1):
            for each in (stream, second):
                each.send("ticks", row(0))
        wait_until(lambda: firsts(b.stream("ticks", row(1), timeout=20)) == [MAX_OPEN])
        server.wait_for_queue(2)
    stream.client.stop_stream(cancel_requests=True)
    server.wait_for_queue(0)


def test_a_run_that_keeps_responding_may_pass_max_run_seconds(a):
    count = 4 * MAX_RUN_SECONDS + 2
    assert firsts(a.stream("long", row(count))) == list(range(count))


def test_a_bad_input_costs_its_batch_their_requests_but_not_their_sequences(server, a, threads):
    with a.sequence("sums") as innocent, a.sequence("sums") as culprit:
        for sequence in (innocent, culprit):
            for _ in range(10):  # so that its cost is known
                sequence.infer(row(1))
        body = {
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [HOLD]}],
            "parameters": {"sequence_id": 9, "sequence_start": True, "sequence_end": True},
        }
        with server.send_and_leave_open("sums", body):
            wait_until(lambda: "sums is held" in server.log())
            failures = [
                threads.submit(refusal, OdlaStatus.DL_ERROR, sequence.infer, row(code))
                for sequence, code in ((innocent, 1), (culprit, RAISE))
            ]
            server.wait_for_queue(2)
        assert all("in a batch with this request" in each.result() for each in failures)
        assert innocent.infer(row(1))["y"] == culprit.infer(row(1))["y"] == 11


def test_a_request_for_one_model_keeps_no_sequence_of_another_alive(stream):
    for model, number in (("left", 1), ("right", 2), ("right", 1), ("left", 2)):
        stream.send(model, row(number), request_id="0", sequence_id=number, sequence_start=True, timeout=20_000_000)
    assert [y for _, y in received(stream, 4)] == [2, 4, 2, 4]


def test_a_model_that_an_ensemble_lists_twice_starts_at_its_first_run_and_ends_at_its_last(a):
    with a.sequence("flags_twice") as sequence:
        assert [sequence.infer(row(0), end=end)["y"].item() for end in (False, False, True)] == [10, 0, 2]


@pytest.mark.parametrize(
    ("model", "expected"), [("flags_of_each", [[1, 10], [0, 10, 22]]), ("nested", [[100, 1000], [0, 1000, 2002]])]
)
def test_a_step_after_a_stream_ends_at_the_last_response(a, model, expected):
    with a.sequence(model) as sequence:
        assert firsts(sequence.stream(row(0))) == []  # so the start falls to the next request
        assert [firsts(sequence.stream(row(count), end=count == 3)) for count in (2, 3)] == expected
