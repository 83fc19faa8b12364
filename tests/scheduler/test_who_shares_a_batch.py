"""Rows that are only declared independent meet no other tenant's, and padding comes off the right axes."""

from functools import partial

import numpy as np
import pytest
from onnx import helper

from tests.support import onnx_models
from tests.support.onnx_models import FLOAT, INT64, node, value
from tests.support.server import Server

DECLARED = "max_batch_size: 4096 dynamic_batching { }"
WIDTH = 16
TABLE = np.arange(20 * WIDTH, dtype=np.float32).reshape(20, WIDTH) % 7 * (np.arange(20) > 0)[:, None].astype("f")
SETTINGS = """
allow_anonymous = true
short_lane = false
[tenants.a]
key = "a"
[tenants.b]
key = "b"
[model]
vouched = {batch_across_tenants = true}
apart = {batch_across_tenants = false}
encoder = {pad_inputs = "ids"}
opaque = {pad_inputs = "ids"}
listed = {pad_inputs = "ids", trim_outputs = "tokens, channels"}
map_listed = {pad_inputs = "ids", trim_outputs = "map"}
"""


def hidden(nodes, results):
    """The nodes inside an If, where no proof can follow them. Each result is made under its name with an underscore."""
    branch = helper.make_graph(nodes, "branch", [], [value(f"{name}_", FLOAT, None) for name in results])
    return [node("If", ["always"], results, then_branch=branch, else_branch=branch)]


def counting_rows():
    """Each row is the sum of all the rows of its batch."""
    nodes = [node("ReduceSum", ["x", "first"], ["sum"]), node("Max", ["x", "sum"], ["y_"])]
    x, y = (value(name, FLOAT, ["batch", 2]) for name in "xy")
    return onnx_models.model(hidden(nodes, ["y"]), [x], [y], always=np.True_, first=np.array([0]))


def encoder(opaque):
    """Every dimension of its outputs is misleadingly called `length`."""
    nodes = [
        node("Gather", ["table", "ids"], ["tokens_"]),
        node("Transpose", ["tokens_"], ["channels_"], perm=[0, 2, 1]),
        node("MatMul", ["tokens_", "channels_"], ["map_"]),
        node("ReduceSum", ["tokens_", "one"], ["sum"], keepdims=0),
        node("Shape", ["ids"], ["rows"], end=1),
        node("Concat", ["rows", "rest"], ["shape"], axis=0),
        node("Reshape", ["sum", "shape"], ["pooled_"]),
        node("Concat", ["tokens_", "tokens_"], ["twice_"], axis=1),
    ]
    ranks = {"tokens": 3, "channels": 3, "map": 3, "pooled": 2, "twice": 3}
    outputs = [value(name, FLOAT, ["batch", *["length"] * (rank - 1)]) for name, rank in ranks.items()]
    nodes = hidden(nodes, list(ranks)) if opaque else nodes + [node("Identity", [f"{n}_"], [n]) for n in ranks]
    ids = value("ids", INT64, ["batch", "length"])
    return onnx_models.model(nodes, [ids], outputs, table=TABLE, one=[1], rest=[-1], always=np.True_)


def encoded(ids):
    tokens = TABLE[ids]
    channels, twice = tokens.transpose(0, 2, 1), np.concatenate([tokens, tokens], 1)
    return {"tokens": tokens, "channels": channels, "map": tokens @ channels, "pooled": tokens.sum(1), "twice": twice}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharing")
    models = {
        "spin": (onnx_models.spin(), ""),
        "declared": (counting_rows(), DECLARED),
        "unused": (counting_rows(), DECLARED),
        "vouched": (counting_rows(), ""),
        "proved": (onnx_models.scale(1), ""),
        "apart": (onnx_models.scale(1), ""),
        "encoder": (encoder(False), ""),
        **dict.fromkeys(("opaque", "listed", "map_listed"), (encoder(True), DECLARED)),
    }
    for name, (built, config) in models.items():
        onnx_models.save(built, path / f"models/{name}/1/model.onnx")
        (path / f"models/{name}/config.pbtxt").write_text(config)
    (path / "server.toml").write_text(f'models = "models"\n{SETTINGS}')
    with Server("--config", path / "server.toml") as running:
        yield running


def together(server, threads, model, calls):
    """The outputs of calls that all waited at once, and the number of runs that they took."""
    for call in calls * 2:
        call()
    before = server.statistics(model)["execution_count"]
    with server.device_held():
        futures = [threads.submit(call) for call in calls]
        server.wait_for_queue(len(calls))
    return [future.result() for future in futures], server.statistics(model)["execution_count"] - before


@pytest.mark.parametrize(
    ("model", "runs", "answers"),
    [
        ("declared", 2, [3, 3, 4]),
        ("vouched", 1, [7, 7, 7]),
        ("proved", 1, [1, 2, 4]),
        ("apart", 2, [1, 2, 4]),
    ],
)
def test_tenants_share_a_batch_only_by_proof_or_by_the_operators_word(server, threads, model, runs, answers):
    callers = [("a", "one"), ("a", "two"), ("b", "one")]
    calls = [
        partial(server.client("http", key=key, name=name).infer, model, {"x": np.full((1, 2), 2**at, np.float32)})
        for at, (key, name) in enumerate(callers)
    ]
    outputs, counted = together(server, threads, model, calls)
    assert ([each["y"][0, 0] for each in outputs], counted) == (answers, runs)


def test_a_declared_models_first_request_is_not_probed_with_one_row(server):
    server.client("http", key="b").infer("proved", {"x": np.ones((1, 2), np.float32)})
    outputs = server.client("http", key="a").infer("unused", {"x": np.ones((4000, 2), np.float32)})
    assert (outputs["y"] == 4000).all()


@pytest.mark.parametrize(
    ("model", "wanted", "runs"),
    [
        ("encoder", ["tokens", "channels", "map", "pooled"], 1),
        ("encoder", ["twice"], 3),
        ("opaque", ["pooled"], 3),
        ("opaque", ["tokens", "channels", "map"], 3),
        ("listed", ["pooled"], 1),
        ("map_listed", ["map"], 4),
    ],
)
def test_padding_is_cut_from_just_the_axes_that_have_it(server, threads, model, wanted, runs):
    draws, pier = np.random.default_rng(0), server.client("http")
    sent = [draws.integers(1, 20, shape) for shape in ((1, 9), (2, WIDTH), (1, 12), (2, 12))]
    calls = [partial(pier.infer, model, {"ids": ids}, outputs=wanted) for ids in sent]
    outputs, counted = together(server, threads, model, calls)
    for ids, got in zip(sent, outputs, strict=True):
        assert {name: got[name].tolist() for name in got} == {name: encoded(ids)[name].tolist() for name in wanted}
    assert counted == runs
