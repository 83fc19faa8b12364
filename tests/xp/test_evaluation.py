"""When recorded calls are sent, what crosses the network, and what the server is left with."""

import gc
import re
import runpy
import subprocess
import sys
import time
import weakref
from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorpier
from tensorpier import OdlaError, OdlaStatus
from tests.support.keyed_server import KeyedServer, refusal
from tests.support.relays import Relay
from tests.support.server import ROOT, Server, wait_until

LARGE = np.arange(2**16, dtype=np.float32)


class Link(Relay):
    """A client over HTTP, and the requests and distinct graphs that it sends."""

    def __enter__(self):
        self.client = tensorpier.Client(f"http://{self.address}", shared_memory=False)
        self.xp, self.bodies = self.client.xp, set()
        return self

    def __exit__(self, *_):
        self.client.close()
        super().__exit__()

    def requests(self):
        """Since the last time."""
        heard = bytes(self.heard)
        del self.heard[: len(heard)]
        lines = [b" ".join(each).decode() for each in re.findall(rb"(GET|POST|PUT|DELETE) (/\S+) HTTP/1.1\r\n", heard)]
        self.bodies.update(re.findall(rb'"arguments":.*?}],"outputs":', heard.replace(b" ", b"")))
        names = {"POST /v1/tensors": "put"}
        return [names.get(line, "run" if "onnx.Graph" in line else line.split()[0]) for line in lines]


@pytest.fixture
def link(server):
    with Link(server.ports["http"]) as link:
        yield link


def memory(client):
    return sum(each["memory_bytes"] for each in client.usage())


def test_the_first_example(pier):
    x, w = np.arange(6.0).reshape(2, 3), np.ones((3, 4))
    xp = pier.xp
    assert xp.sum(xp.asarray(x) @ xp.asarray(w) + 1).numpy() == np.sum(x @ w + 1)


def test_an_expression_is_one_graph_whatever_its_numbers(link):
    x = link.xp.asarray(LARGE)
    assert link.requests() == ["put"]
    for turn in range(4):
        y, expected = x[turn : turn + 30_000], LARGE[turn : turn + 30_000]
        for _ in range(25):
            y, expected = y * 0.5 + turn, expected * 0.5 + turn
        assert link.requests() == []
        assert float(y[-turn - 1]) == expected[-turn - 1]
        assert len(link.heard) < 2**15
        assert link.requests() == ["run"]
    assert len(link.bodies) == 1


def test_kmeans_takes_one_request_for_each_iteration(link):
    script = runpy.run_path(ROOT / "examples/kmeans.py")
    data = script["make_points"]()
    steps = script["kmeans"](link.xp.asarray(data), link.xp.asarray(data[:8]))
    assert data.shape[0] == 100_000 and link.requests() == ["put"]
    for expected, _ in islice(script["kmeans"](data, data[:8]), 8):
        centres, _ = next(steps)
        assert_allclose(centres.numpy(), expected, atol=0.01)
        assert link.requests() == ["run"]
    assert len(link.bodies) == 1


def test_kmeans_as_a_script(server):
    command = [sys.executable, "examples/kmeans.py", server.url("grpc")]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert float(re.findall(r"moved by (\S+)", printed)[-1]) < 0.01


def test_a_large_array_that_is_needed_again_is_kept(link):
    with link.xp.asarray(LARGE) as x:
        y = x + 1
        assert [float(y[0]), float(y[1])] == [1, 2]
        link.requests()
    assert link.requests() == ["DELETE"]  # nothing has to read x any more
    assert float(y[2]) == 3


def test_a_loop_keeps_only_what_it_reads_again(link):
    doubled = link.xp.asarray(LARGE) * 2
    for turn in range(5):
        moved = doubled + turn
        assert float(moved[1]) == 2 + turn
    assert [each for each in link.requests() if each != "DELETE"] == ["put"] + ["run"] * 6
    assert moved._node().is_pending and not doubled._node().is_pending


def test_small_arrays_beside_the_wanted_one_come_with_it(link):
    y = link.xp.asarray(LARGE) * 2
    least, most = link.xp.min(y), link.xp.max(y)
    assert (float(least), float(most)) == (0, 2 * LARGE[-1])
    assert link.requests() == ["put", "run"]


@pytest.mark.parametrize("size", [4, 20_000])
def test_a_long_loop_neither_piles_up_nor_makes_ever_new_graphs(link, size):
    x = link.xp.zeros(size, dtype=link.xp.int32)
    for step in range(10_000):
        x += step
    assert_array_equal(x.numpy(), np.full(size, sum(range(10_000))))
    requests = link.requests()
    assert 1 <= len(link.bodies) <= 6 and 10 < requests.count("run") < 100
    assert sum(type(each).__name__ == "Node" for each in gc.get_objects()) < 2000


def test_a_history_of_results_is_computed_as_the_loop_goes(link):
    x, history = link.xp.zeros(3), []
    for _ in range(403):
        x = x + 1
        history.append(link.xp.sum(x))
    link.requests()
    assert [float(each) for each in history] == [3 * step for step in range(1, 404)]
    assert len(link.requests()) <= 3


def test_a_loop_of_views_does_not_pile_up(xp):
    x = xp.asarray([[1, 2], [3, 4]])
    for _ in range(1001):
        x = x.T
    assert len(x._moves) == 1 and x.numpy().tolist() == [[1, 3], [2, 4]]


def test_one_call_with_more_steps_than_a_graph_may_have(xp):
    x = xp.asarray([1.0, 2.0])
    assert_array_equal(xp.stack([x * each for each in range(1100)]).numpy(), np.outer(range(1100), [1, 2]))


def test_host_arrays_are_taken_as_they_were(xp):
    for given in (np.ones(3), np.ones(LARGE.size)):
        x = xp.asarray(given) + given
        given[:] = 5
        x.numpy()[:] = 7
        assert (x.numpy() == 2).all()


def test_threads_share_a_client_and_its_arrays(xp, threads):
    shared = xp.asarray(LARGE) + 1

    def work(number):
        x = shared
        for _ in range(10):
            x = x + number
            assert float(x[0]) == float(x[1]) - 1
        return float(x[0]), shared.id

    values, ids = zip(*threads.map(work, range(8)), strict=True)
    assert values == tuple(1 + 10 * number for number in range(8)) and len(set(ids)) == 1


def test_an_unclosed_client_can_be_collected(server):
    client = server.client("http")
    assert float(client.xp.sum(client.xp.ones(3))) == 3
    reference = weakref.ref(client)
    del client
    assert reference() is None


@pytest.mark.slow
def test_freeing_the_end_of_a_lease_and_a_restart():
    with Server("--lease-seconds=1") as first:
        client, port = first.client("http"), first.ports["http"]
        xp, before = client.xp, memory(client)
        x = xp.asarray(LARGE)
        for step in range(20):
            x = x + 1
            assert float(x[0]) == step + 1
        wait_until(lambda: memory(client) - before < 2.5 * LARGE.nbytes)
        del x
        wait_until(lambda: memory(client) - before < LARGE.nbytes)
        old = xp.asarray(LARGE)
        assert float(xp.sum(xp.ones(3))) == 3
        time.sleep(2.5)
        assert float(xp.sum(xp.ones(3))) == 3 and float(old[1]) == 1
    with Server(env={"TENSORPIER_HTTP_PORT": str(port)}), client:
        assert float(xp.sum(xp.ones(3))) == 3
        with pytest.raises(OdlaError, match="restart") as refused:
            float(old[1])
        assert refused.value.status is OdlaStatus.FULL_RESET
        assert "not readable" in repr(old)


@pytest.mark.slow
def test_an_array_that_cannot_be_computed_fails_alone_and_never_sees_a_later_write(tmp_path):
    tenants = {"plain": {}, "small": {"upload": True, "memory": 3 * 2**20}}
    with KeyedServer(tmp_path, tenants) as server, server.tenant("plain") as plain, server.tenant("small") as small:
        with plain.put(LARGE) as x:
            refused = x + 1
            assert_array_equal(plain.run_op("relu", [x])[0], LARGE)
        assert "(upload)" in refusal(OdlaStatus.FAILURE, refused.numpy) and "(upload)" in repr(refused)

        step, shape = np.ones((1, 1, 4), np.float32), (1, 2**16, 4)
        keys, values = (small.put(np.zeros(shape, np.float32)) for _ in range(2))
        no_room = small.xp.stack([keys, keys])
        total = small.xp.sum(no_room)
        small.run_op("attention", [step, step, step, keys, values], {"pos": 0})
        assert float(total) == 0
        assert "given to a call" in refusal(OdlaStatus.MEM_ERROR, small.xp.max, no_room)


def test_the_sdk_needs_neither_onnx_nor_torch(server):
    code = f"""
import sys, tensorpier
xp = tensorpier.Client({server.url("http")!r}).xp
assert float(xp.sum(xp.arange(5))) == 10 and not {{"onnx", "onnxruntime", "torch", "einops"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)
