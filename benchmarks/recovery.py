"""What bystanders see when the worker is killed, and when another tenant sends a run that never ends."""

import collections
import contextlib
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
from tritonclient.utils import InferenceServerException

from benchmarks import minilm, restarts, shared_server, stock_client
from benchmarks.callers import Callers, Question, Traffic
from benchmarks.measuring import Span, print_header, print_row, wait
from benchmarks.shared_server import MINILM, key_of
from tests.support import onnx_models

_KILLS = 20
_MAX_RUN_SECONDS = 2
_BYSTANDERS = {"http_bystander": "http", "grpc_bystander": "grpc"}  # and their doors
_CONNECTIONS = 2  # of each
_QUESTIONS = 32  # enough to notice a stale answer, or another caller's
_TALLY = ("Bystander calls", "Failed or wrong", "Bystanders quarantined")


def _questions():
    session = onnxruntime.InferenceSession(minilm.download())
    names = [output.name for output in session.get_outputs()]
    all_inputs = [minilm.inputs(1, seed=seed) for seed in range(_QUESTIONS)]
    return [Question(inputs, dict(zip(names, session.run(None, inputs), strict=True))) for inputs in all_inputs]


def _wait_for_service(bystanders):
    """Until some answers are to calls that are yet to be sent."""
    for callers in bystanders.values():
        callers.wait_until_finished(callers.finished + 2 * _CONNECTIONS)


@contextlib.contextmanager
def _standing_by(server, bystanders, questions):
    """Gives a list, which holds all their calls once the block has ended."""
    calls = []
    with contextlib.ExitStack() as stack:
        each = []
        for name, callers in bystanders.items():
            traffic = Traffic(server, key_of(name), MINILM, questions, _CONNECTIONS, door=_BYSTANDERS[name])
            each.append(stack.enter_context(callers.sending(traffic, may_fail=True)))
        _wait_for_service(bystanders)
        yield calls
    calls += [call for own in each for call in own]


def _print_with_tally(cells, server, calls):
    failures = collections.Counter(call.failure for call in calls if call.failure)
    accounts = shared_server.usage(server)
    quarantined = sum(bool(accounts[name]["quarantined"]) for name in _BYSTANDERS)
    print_row(*cells, *map(str, (len(calls), failures.total(), quarantined)))
    for failure, count in failures.most_common(3):
        print(f"\n{count} x {failure}")


def _seconds_to_service(killed, calls):
    answered = (call.span.ended for call in calls if call.span.began > killed and not call.failure)
    return min(answered, default=math.inf) - killed


def _kill_the_worker(server, bystanders, questions, seconds):
    kills = []
    with _standing_by(server, bystanders, questions) as calls:
        for _ in range(_KILLS):
            time.sleep(seconds)
            [worker] = psutil.Process(server.pid).children()
            worker.kill()
            kills.append(time.perf_counter())
            _wait_for_service(bystanders)
    outages = [_seconds_to_service(killed, calls) for killed in kills]
    title = "From killing the worker until a MiniLM request sent after that is answered"
    print_header(title, "Kills", "Median", "Worst", *_TALLY)
    _print_with_tally([str(_KILLS), f"{statistics.median(outages):.2f} s", f"{max(outages):.2f} s"], server, calls)


def _status_of_endless_loop(infer):
    try:
        infer("spin", stock_client.tensors("http", {"steps": np.array(onnx_models.ENDLESS, np.int64)}))
    except InferenceServerException as failure:
        return failure.status()
    return "200"


def _worst(spans):
    return f"{1e3 * max(span.seconds for span in spans):.0f} ms"


def _send_an_endless_loop(server, bystanders, questions):
    with (
        stock_client.connect(server, "http", key_of("culprit")) as infer,
        _standing_by(server, bystanders, questions) as calls,
    ):
        calm = wait(_MAX_RUN_SECONDS)
        status = _status_of_endless_loop(infer)
        spinning = Span(calm.ended, time.perf_counter())
        _wait_for_service(bystanders)
    title = f"An endless ONNX Loop, with runs limited to {_MAX_RUN_SECONDS} s"
    print_header(title, "Its sender gets", "Bystanders' worst latency before", "Meanwhile", *_TALLY)
    before = [call.span for call in calls if calm.began < call.span.ended <= calm.ended]
    meanwhile = [call.span for call in calls if call.span.ended > spinning.began and call.span.began < spinning.ended]
    _print_with_tally([f"{status} after {spinning.seconds:.2f} s", _worst(before), _worst(meanwhile)], server, calls)


def _kill_with_larger_loads():
    title = f"From killing the worker until requests sent after that are answered ({restarts.KILLS} kills)"
    programs, many = restarts.with_programs("torch-cpu"), restarts.with_many_models()
    print_header(title, "Served", "First answer, median", "All, median", "All, worst")
    print_row(f"{restarts.PROGRAMS} on `torch-cpu`, each called", *restarts.cells(programs))
    print_row(f"{restarts.MANY} small ONNX models on `cpu`, the last called", *restarts.cells(many))


def run(rounds, seconds):
    questions = _questions()
    with contextlib.ExitStack() as stack:
        models = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        onnx_models.save(onnx_models.spin(), models / "spin.onnx")
        flags = [minilm.FLAG, f"--models={models}", f"--max-run-seconds={_MAX_RUN_SECONDS}"]
        server = stack.enter_context(shared_server.start(dict.fromkeys([*_BYSTANDERS, "culprit"], 1), *flags))
        bystanders = {name: stack.enter_context(Callers()) for name in _BYSTANDERS}
        _kill_the_worker(server, bystanders, questions, seconds)
        _send_an_endless_loop(server, bystanders, questions)
    _kill_with_larger_loads()
