"""`map` and `map_op`, in both clients and through both doors."""

import asyncio
import gc
import io
import itertools
import pickle
import queue
import re
import signal
import sys
import threading

import numpy as np
import pytest

import tensorpier
from tensorpier import OdlaStatus
from tests.support.attending import put_caches, token
from tests.support.either_client import KINDS, client_of
from tests.support.grpc_gateway import Gateway
from tests.support.keyed_server import usage
from tests.support.onnx_models import ENDLESS, TABLE
from tests.support.server import Server, wait_until


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(
    params=["sync-grpc", "async-grpc", *[pytest.param(f"{kind}-http", marks=pytest.mark.slow) for kind in KINDS]]
)
def either(server, request):
    kind, door = request.param.split("-")
    with client_of(kind, server.url(door)) as pier:
        yield pier


def row(number):
    return {"x": np.full((1, 4), number, np.float32)}


def numbers(results):
    return [int(outputs["y"][0, 0]) for outputs in results]


def steps(count):
    return {"steps": np.array(count, np.int64)}


def test_each_item_gets_its_own_outputs_in_order(either):
    random = np.random.default_rng(6)
    sizes = random.choice([0, 1, 2, 70, 20_000], 100, p=[0.03, 0.8, 0.1, 0.05, 0.02])
    arrays = [random.random((rows, 4), np.float32) for rows in sizes]
    results = list(either.map("rows", ({"x": array} for array in arrays)))
    assert len(results) == len(arrays)
    for outputs, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(outputs["y"], array, strict=True)
        assert outputs["y"].flags.writeable and outputs["y"].flags.owndata


def test_many_items_share_a_message_and_each_is_counted(server, kind):
    with Gateway(server) as gateway, client_of(kind, gateway.url) as pier:
        before = server.statistics("rows"), usage(pier)["requests"]
        assert numbers(pier.map("rows", list(map(row, range(1000))))) == list(range(1000))
        after = server.statistics("rows"), usage(pier)["requests"]
    assert gateway.methods == ["Usage", "Pipeline", "Usage"]
    assert gateway.messages < 500
    assert after[1] - before[1] == after[0]["inference_count"] - before[0]["inference_count"] == 1000
    successes = [statistics["inference_stats"]["success"]["count"] for statistics, _ in (before, after)]
    assert successes[1] - successes[0] == 1000


def test_many_items_share_an_http_request_and_each_is_counted(server, kind):
    with client_of(kind, server.url("http")) as pier:
        before = usage(pier)["requests"]
        results = list(pier.map("rows", list(map(row, range(1000)))))
        assert usage(pier)["requests"] - before == 1000
    assert numbers(results) == list(range(1000))
    assert len({outputs.request_id for outputs in results}) < 900


@pytest.mark.parametrize("door", ["grpc", "http"])
def test_rows_that_mix_are_never_stacked(server, door):
    with server.client(door) as pier:
        results = pier.map("softmax_across", [{"x": np.zeros((1, 3), np.float32)}] * 200)
        assert all((outputs["y"] == 1).all() for outputs in results)


@pytest.mark.parametrize("door", ["grpc", "http"])
def test_a_bad_item_among_stacked_ones_fails_alone(server, door):
    ids = [99 if index == 300 else index % len(TABLE) for index in range(400)]
    with server.client(door) as pier:
        results = list(pier.map("lookup", [{"ids": np.array([each])} for each in ids], return_exceptions=True))
    assert results.pop(300).index == 300
    np.testing.assert_array_equal(np.concatenate([each["vectors"] for each in results]), TABLE[ids[:300] + ids[301:]])


def test_a_failure_is_raised_in_its_place(either):
    results = either.map("rows", [row(0), row(1), {"z": row(2)["x"]}, row(3)])
    assert numbers(itertools.islice(results, 2)) == [0, 1]
    with pytest.raises(tensorpier.InvalidRequestError, match=r"^item 2: .*'z'") as raised:
        next(results)
    assert raised.value.request_id
    assert pickle.loads(pickle.dumps(raised.value)).index == 2


def test_failures_come_as_values_on_request(either):
    items = [{"x": np.zeros((1, 4))}, row(1), "no dict", {"x": [[3, 3, 3, 3]]}, {0: row(0)["x"]}]
    wrong_type, first, no_dict, second, no_name = either.map("rows", items, return_exceptions=True)
    assert (wrong_type.index, wrong_type.status) == (0, OdlaStatus.UNSUPPORTED_DATATYPE)
    assert (no_dict.index, no_dict.status) == (2, OdlaStatus.INVALID_PARAM)
    assert (no_name.index, no_name.status) == (4, OdlaStatus.INVALID_PARAM)
    assert numbers([first, second]) == [1, 3]


def test_the_sources_own_failure_comes_after_its_items(either):
    def source():
        yield row(7)
        raise KeyError("mine")

    results = either.map("rows", source())
    assert numbers([next(results)]) == [7]
    with pytest.raises(KeyError, match="mine"):
        next(results)


def test_what_is_no_iterable_of_items_is_refused_at_once(either):
    for inputs, options in ((row(0), {}), (5, {}), ([], {"window": 0}), ([], {"keep": "always"})):
        with pytest.raises(tensorpier.InvalidRequestError):
            either.map("rows", inputs, **options)
    assert list(either.map("rows", [])) == []


def test_an_endless_source_is_read_only_a_window_ahead(either):
    counter = itertools.count()
    results = either.map("rows", map(row, counter), window=8)
    assert repr(counter) == "count(0)"
    assert numbers(itertools.islice(results, 20)) == list(range(20))
    results.close()
    assert next(counter) <= 28
    wait_until(lambda: not any(thread.name == "tensorpier-map" for thread in threading.enumerate()))


def test_the_window_is_bounded_by_bytes_too(server, monkeypatch):
    monkeypatch.setattr("tensorpier._map.flow._WINDOW_BYTES", 2**20)
    counter, array = itertools.count(), np.zeros(2**16, np.float32)
    with server.client("grpc") as pier:
        assert len(list(itertools.islice(pier.map("identity_fp32", ({"x": array} for _ in counter)), 3))) == 3
    assert next(counter) <= 3 + 4


def test_a_source_may_wait_for_the_last_result_and_reuse_its_array(either):
    feedback, reused = queue.Queue(), row(0)

    def source():
        for number in range(3):
            for twin in (0, 1):
                reused["x"][:] = 2 * number + twin
                yield reused
            feedback.get(timeout=30)

    seen = []
    for outputs in either.map("rows", source()):
        seen += numbers([outputs])
        if len(seen) % 2 == 0:
            feedback.put(None)
    assert seen == list(range(6))


@pytest.mark.slow
def test_an_item_times_out_alone(either):
    items = [steps(ENDLESS), steps(3)]
    endless, brief = either.map("spin", items, timeout=1.0, return_exceptions=True)
    assert (endless.index, endless.status, brief["count"]) == (0, OdlaStatus.TIMEOUT, 3)


def test_leaving_the_loop_drops_the_rest_on_the_server(server, either):
    results = either.map("spin", itertools.chain([steps(1)], [steps(ENDLESS)] * 3), timeout=None, window=1)
    assert next(results)["count"] == 1
    wait_until(
        lambda: isinstance(next(either.map("spin", [steps(1)], timeout=0.05, return_exceptions=True)), Exception)
    )
    results.close()
    assert either.infer("spin", steps(2))["count"] == 2
    server.wait_for_queue(0)


def test_the_options_of_infer_apply(either):
    pair = {"a": np.ones((1, 3), np.float32), "b": np.ones((1, 3), np.float32)}
    assert [list(each) for each in either.map("pair", [pair] * 2, outputs=["sum"], priority=2)] == [["sum"]] * 2
    [expected] = [either.infer("scale", {"x": [[1, 2]]}, version=2)["y"].tolist()]
    assert [each["y"].tolist() for each in either.map("scale", [{"x": [[1, 2]]}], version=2)] == [expected]


def test_resident_tensors_go_in_and_come_out(server, door):
    with server.client(door) as pier:
        before = usage(pier)["tensors"]
        results = pier.map("rows", ({"x": pier.put(row(number)["x"])} for number in range(20)), keep=True)
        assert [each["y"].numpy()[0, 0] for each in itertools.islice(results, 5)] == list(range(5))
        results.close()
        gc.collect()
        # What was in flight at the stop has no handle, and goes with its lease.
        wait_until(lambda: usage(pier)["tensors"] - before <= 15)


def test_items_that_change_a_resident_tensor_run_in_order(server, door):
    with server.client(door) as pier:
        _, cache = caches = put_caches(pier)
        sent = []

        def items():
            for value in range(1, 40):
                sent.append(cache.numpy().item(0))
                yield [token(1), token(1), token(value), *caches]

        assert [y.item(0) for (y,) in pier.map_op("attention", items())] == pytest.approx(range(1, 40))
        assert sent == list(range(39))


def test_ops_map_too(either):
    results = either.map_op("topk", ([np.float32([1, number, 2])] for number in range(3, 9)), {"k": 1})
    assert [(values.item(), indices.item()) for values, indices in results] == [(each, 1) for each in range(3, 9)]


def test_results_beyond_a_gateways_limit_arrive(server, kind):
    counts = [5, 1_500_000, 7, 1_500_000]
    with Gateway(server) as gateway, client_of(kind, gateway.url, shared_memory=False) as pier:
        results = pier.map("fill", [{"shape": np.array([count])} for count in counts])
        assert [len(outputs["y"]) for outputs in results] == counts


def test_a_short_queue_only_slows_it(strict_server, kind, door):
    with client_of(kind, strict_server.url(door)) as pier:
        assert numbers(pier.map("rows", map(row, range(40)))) == list(range(40))


def test_a_gateway_that_denies_the_stream_gets_plain_calls(server, kind):
    with Gateway(server, denied=["Pipeline"]) as gateway, client_of(kind, gateway.url, retries=0) as pier:
        assert numbers(pier.map("rows", map(row, range(40)))) == list(range(40))
    assert set(gateway.methods) == {"Pipeline", "Call"}


def test_an_asynchronous_source_feeds_it(server, door):
    async def source():
        for number in itertools.count():
            yield row(number)
            await asyncio.sleep(0)

    async def first_five():
        seen = []
        async with tensorpier.AsyncClient(server.url(door)) as pier:
            async for outputs in pier.map("rows", source()):
                seen.append(outputs)
                if len(seen) == 5:
                    break
        return numbers(seen)

    assert asyncio.run(first_five()) == list(range(5))
    with server.client(door) as pier, pytest.raises(tensorpier.InvalidRequestError, match="AsyncClient"):
        next(pier.map("rows", source()))


def test_closing_the_client_ends_its_maps(server, door):
    with server.client(door) as pier:
        results = pier.map("rows", map(row, itertools.count()))
        next(results)
    with pytest.raises(tensorpier.OdlaError, match="closed"):
        next(results)


@pytest.mark.parametrize(("terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_the_bar_shows_only_on_a_terminal(server, monkeypatch, terminal, wanted):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stderr)
    with server.client("grpc") as pier:
        assert len(list(pier.map("rows", [row(0)] * 12, progress=wanted))) == 12
    assert "12/12" in stderr.getvalue() if terminal and wanted else not stderr.getvalue()


def test_maps_that_overlap_have_a_line_each(server, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    with server.client("grpc") as pier:
        first, second = pier.map("rows", [row(0)] * 3), pier.map("identity_fp32", [{"x": np.float32([1])}] * 5)
        next(first), next(second)
        assert re.search(r"rows [^\r\n]*/3[^\r\n]*\nidentity_fp32 [^\r\n]*/5", stderr.getvalue())
        assert (len(list(first)), len(list(second))) == (2, 4)
    assert "5/5" in stderr.getvalue() and sys.stderr is stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_of_the_server_loses_no_item(model_folder, threads, ending):
    model = f"--model=rows={model_folder / 'rows.onnx'}"
    restarted, counts = threading.Event(), {}

    def source(case):
        for number in itertools.count():
            counts[case] = number + 1
            # Every tenth is large, and goes through shared memory.
            yield {"x": np.full((1 if number % 10 else 20_000, 4), number, np.float32)}
            if restarted.is_set():
                return

    def run(kind, url):
        with client_of(kind, url, timeout=120) as pier:
            return numbers(pier.map("rows", source((kind, url)), window=50))

    with Server(model) as first:
        cases = [(kind, first.url(door)) for kind in KINDS for door in ("grpc", "http")]
        runs = [threads.submit(run, *case) for case in cases]
        wait_until(lambda: all(counts.get(case, 0) > 100 for case in cases))
        first.process.send_signal(ending)
        first.process.wait(20)
    with Server(model, *[f"--{door}-port={port}" for door, port in first.ports.items()]):
        restarted.set()
        assert [each.result(120) for each in runs] == [list(range(counts[case])) for case in cases]
