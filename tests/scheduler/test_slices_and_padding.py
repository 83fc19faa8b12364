"""Requests that are cut up, padded or overtaken on a real server still get the answers they would get alone."""

import numpy as np
import pytest

from tensorpier import OdlaError
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.onnx_models import FLOAT, INT64, node, value
from tests.support.server import Server, wait_until
from tests.support.stock_client import StockClient

PRODUCTS = 64  # so that even a fast machine takes several chunks' time
LARGE = {"m0": np.random.default_rng(0).standard_normal((24, 512, 256), np.float32)}
EXPECTED = np.roll(LARGE["m0"].max(1), -PRODUCTS, 1)


def pooling():
    """Doubles each token and sums those that its mask keeps."""
    nodes = [
        node("Add", ["ids", "ids"], ["doubled"]),
        node("Mul", ["ids", "mask"], ["kept"]),
        node("ReduceSum", ["kept", "inner"], ["total"], keepdims=0),
        node("ReduceMin", ["ids", "inner"], ["least"], keepdims=0),
    ]
    tokens = {name: value(name, INT64, ["batch", "length"]) for name in ("ids", "mask", "doubled")}
    outputs = [tokens["doubled"], value("total", INT64, ["batch"]), value("least", INT64, ["batch"])]
    return onnx_models.model(nodes, [tokens["ids"], tokens["mask"]], outputs, inner=np.array([1]))


def parameter(name, text):
    return f'parameters {{ key: "{name}" value: {{ string_value: "{text}" }} }}\n'


def doubling_its_rows():
    built = onnx_models.branching(node("Concat", ["x", "x"], ["branch"], axis=0))
    return built, parameter("batch_across_tenants", "true")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("slices")
    widening = onnx_models.model(
        [node("Tile", ["x", "times"], ["y"])],
        [value("x", FLOAT, ["batch", 1])],
        [value("y", FLOAT, ["batch", 2**20])],
        times=np.array([1, 2**20]),
    )
    models = {
        "slow": (onnx_models.slow_rows(PRODUCTS), ""),
        "whole": (onnx_models.slow_rows(PRODUCTS), "max_batch_size: 0"),
        "spin": (onnx_models.spin(), ""),
        "widening": (widening, ""),
        "unpadded": (pooling(), ""),
        "padded": (pooling(), parameter("pad_inputs", "ids = 1000, mask")),
        "declared_wrongly": doubling_its_rows(),
    }
    for name, (built, config) in models.items():
        onnx_models.save(built, path / name / "1/model.onnx")
        (path / name / "config.pbtxt").write_text(config)
    return path


@pytest.fixture(scope="module")
def server(folder):
    with Server("--models", folder, "--no-short-lane") as running:
        yield running


def runs_of(server, model, call):
    server.client("http", name="rival").run_op("topk", [floats(2)], {"k": 1})
    before = server.statistics(model)
    answer = call()
    after = server.statistics(model)
    return answer, *(after[count] - before[count] for count in ("execution_count", "inference_count"))


def test_with_a_rival_about_a_large_request_runs_in_slices(server, stock):
    answer, runs, rows = runs_of(server, "slow", lambda: stock.infer("slow", LARGE))
    np.testing.assert_array_equal(answer["y"], EXPECTED)
    assert (runs > 1, rows) == (True, 24)


def test_a_resident_input_is_sliced_in_place(server):
    with server.client("grpc") as pier, pier.put(LARGE["m0"]) as kept:
        answer, runs, _ = runs_of(server, "slow", lambda: pier.infer("slow", {"m0": kept}))
    np.testing.assert_array_equal(answer["y"], EXPECTED)
    assert runs > 1


def test_a_model_that_opts_out_runs_whole(server):
    answer, runs, _ = runs_of(server, "whole", lambda: server.client("http").infer("whole", LARGE))
    np.testing.assert_array_equal(answer["y"], EXPECTED)
    assert runs == 1


def test_a_light_request_gets_in_between_slices_and_a_kill_loses_none(server, threads):
    light = server.client("http", name="light")
    light.infer("spin", {"steps": 1})
    before = server.statistics("slow")["execution_count"]
    large = threads.submit(server.client("http").infer, "slow", {"m0": np.tile(LARGE["m0"], (3, 1, 1))})
    wait_until(lambda: server.statistics("slow")["execution_count"] > before)
    assert light.infer("spin", {"steps": 1})["count"] == 1
    server.kill_worker()
    assert not large.done()
    np.testing.assert_array_equal(large.result()["y"], np.tile(EXPECTED, (3, 1)))


def test_a_wrong_declaration_is_found_out_by_the_first_slice(server):
    answer, *_ = runs_of(
        server, "declared_wrongly", lambda: server.client("http").infer("declared_wrongly", {"x": floats(600, 2)})
    )
    assert answer["y"].tolist() == floats(600, 2).tolist() * 2
    assert "'declared_wrongly' does not return one row for each row in" in server.log()


def test_a_result_whose_declared_shape_is_too_large_is_refused_before_it_runs(server, stock):
    with server.device_held(), stock.refused(413, "at least 4194304000 bytes", "max_response"):
        stock.infer("widening", {"x": floats(1000, 1)})


@pytest.mark.parametrize(("model", "expected_runs"), [("padded", 2), ("unpadded", 4)])
def test_unequal_lengths_share_a_run_only_if_the_model_opts_in(server, stock, threads, model, expected_runs):
    sent = [np.arange(rows * length).reshape(rows, length) + 5 for rows, length in ((1, 9), (2, 16), (1, 12), (1, 40))]
    for _ in range(2):
        stock.infer(model, {"ids": sent[1], "mask": sent[1]})
    before = server.statistics(model)["execution_count"]
    with server.device_held():
        calls = [threads.submit(stock.infer, model, {"ids": ids, "mask": np.ones_like(ids)}) for ids in sent]
        server.wait_for_queue(len(sent))
    for ids, call in zip(sent, calls, strict=True):
        answer = {name: array.tolist() for name, array in call.result().items()}
        assert answer == {"doubled": (2 * ids).tolist(), "total": ids.sum(1).tolist(), "least": ids.min(1).tolist()}
    assert server.statistics(model)["execution_count"] - before == expected_runs


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        (parameter("pad_inputs", "tokens"), "'tokens'.*'ids', 'mask'"),
        (parameter("pad_inputs", "ids=0.5"), "INT64, and cannot hold '0.5'"),
        (parameter("pad_inputs", "ids") + parameter("trim_outputs", "total"), "trim_outputs names 'total'"),
    ],
)
def test_a_wrong_padding_config_names_the_fault(server, folder, config, phrase):
    onnx_models.save(pooling(), folder / "wrong/1/model.onnx")
    (folder / "wrong/config.pbtxt").write_text(config)
    with pytest.raises(OdlaError, match=phrase):
        server.client("http").load("wrong")


@pytest.mark.slow
def test_a_short_request_overtakes_a_run_and_one_that_overruns_gives_the_lane_up(folder, door):
    with Server("--models", folder) as server:
        stock = StockClient(server, door)
        stock.infer("spin", {"steps": 1})
        with server.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN, "first"):
            server.status()
            with server.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN, "second"):
                for steps in range(20):
                    assert stock.infer("spin", {"steps": steps}, timeout=20_000_000)["count"] == steps
                assert server.status()["worker_restarts"] == 0
