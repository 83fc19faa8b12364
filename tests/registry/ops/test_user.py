"""User ops in a real server."""

import os
import signal
import struct

import numpy as np
import pytest

import tensorpier
from tensorpier import OdlaStatus
from tests.support import plugins
from tests.support.server import Server, wait_until

X = np.float32([-2, 0, 3])
FAILURES = {
    "needs_more": plugins.BROKEN_SOURCES["needs_more"],
    "twin": plugins.BROKEN_SOURCES["twin"],
    "crashes": ("import os; os.abort()", "loading it kills a worker"),
    "hangs": ("import time; time.sleep(600)", "takes more than 2 seconds"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    files = plugins.write(folder, plugins.SOURCES | {name: source for name, (source, _) in FAILURES.items()})
    (folder / "server.toml").write_text(f"user_op = {[file.name for file in files]}\nmax_run_seconds = 2")
    with Server("--config", folder / "server.toml", "--user-op", "exp") as running:
        yield running


def failure_of(call):
    with pytest.raises(tensorpier.OdlaError) as caught:
        call()
    return caught.value


@pytest.mark.parametrize(
    ("op", "params"), [("exp", {"inner_scale": 0.5, "outer_scale": 3}), (3, struct.pack("<iff", 0, 0.5, 3))]
)
def test_all_three_functions_answer_by_name_and_by_sub_op_number(pier, op, params):
    x = np.linspace(-1, 1, 300_000).reshape(3, -1)
    np.testing.assert_allclose(pier.run_op(op, [x], params)[0], 3 * np.exp(0.5 * x), rtol=1e-6)
    assert pier.op_shapes(op, [(2, 0, 5)], params) == [(2, 0, 5)]
    assert pier.op_shapes(op, [()], params) == [()]
    assert pier.op_dtypes(op, [np.float64], params) == [np.float32]


def test_a_user_op_is_listed_and_works_on_resident_tensors(server, pier):
    assert [op["sub_op"] for op in pier.ops() if "sub_op" in op] == [7, 0]
    assert " built in, clip, exp, naughty;" in server.log()
    results = pier.run_op("clip", [pier.put(X), X * 2], {"limits": [-1, 4]}, keep=True)
    assert [result.numpy().tolist() for result in results] == [[-1, 0, 3], [-1, 0, 4]]


def test_a_plugins_refusal_reaches_the_caller(pier):
    refusal = failure_of(lambda: pier.op_dtypes("exp", [bool]))
    assert (refusal.status, str(refusal)) == (
        OdlaStatus.UNSUPPORTED_DATATYPE,
        "exp: takes floats or integers, but bool came",
    )


@pytest.mark.parametrize("name", FAILURES)
def test_a_plugin_that_will_not_load_gives_dl_error_with_the_reason(server, pier, name):
    for call in (lambda: pier.run_op(name, [X]), lambda: pier.op_shapes(name, [(3,)])):
        failure = failure_of(call)
        assert failure.status is OdlaStatus.DL_ERROR
        assert FAILURES[name][1] in str(failure)
    assert f"  failed  user op {name} could not be loaded" in server.log()
    assert pier.status()["ready"]


def test_an_input_that_a_plugin_keeps_does_not_turn_into_a_later_one(pier):
    for value in range(1, 5):
        assert (pier.run_op("naughty", [np.full(100_000, value)], {"sin": 7})[0] == 1).all()


def test_a_plugin_that_crashes_costs_only_its_request(server):
    with server.client("http") as pier:
        assert failure_of(lambda: pier.run_op("naughty", [X], {"sin": 6})).status is OdlaStatus.INTERNAL_LOGIC_ERR
        pier.run_op("naughty", [X], {"sin": 9})
        assert pier.status()["worker_restarts"] == 0
        assert pier.run_op("topk", [X], {"k": 1})[0].tolist() == [3]
        assert failure_of(lambda: pier.run_op("naughty", [X], {"sin": 5})).status is OdlaStatus.PARTITION_RESET
        assert pier.run_op("naughty", [X])[0].tolist() == X.tolist()
        assert pier.run_op("topk", [X], {"k": 1})[0].tolist() == [3]


@pytest.mark.slow
def test_a_new_worker_runs_the_source_that_was_read_at_the_load(tmp_path):
    source = plugins.SOURCES["naughty"].replace("    return [x]\n", "    return [x * 0 + [1, os.getpid()]]\n")
    (file,) = plugins.write(tmp_path, {"edited": source})
    with Server(f"--user-op={file}") as server, server.client("http") as pier:
        answer, worker = pier.run_op("edited", [np.int64([0, 0])])[0].tolist()
        file.write_text(source.replace("[1, os", "[22, os"))
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: pier.status()["worker_restarts"])
        later_answer, later_worker = pier.run_op("edited", [np.int64([0, 0])])[0].tolist()
    assert later_worker != worker
    assert later_answer == answer == 1


@pytest.mark.slow
def test_a_slow_plugin_holds_up_no_other_op(tmp_path, threads):
    flags = [f"--user-op={path}" for path in plugins.write(tmp_path, plugins.SOURCES)]
    with Server(*flags, "--example", "--drain-seconds=0.1") as server, server.client("http", retries=0) as pier:
        slow = threads.submit(pier.run_op, "naughty", [X], {"sin": 20})
        wait_until(lambda: "holding the GIL" in server.log())
        assert pier.run_op("topk", [X], {"k": 1})[0].tolist() == [3]
        assert pier.run_op("clip", [X], {"limits": [-1, 1]})[0].tolist() == [-1, 0, 1]
        assert not slow.done()
        assert pier.status()["worker_restarts"] == 0
