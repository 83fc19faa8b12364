"""A mistake is refused when the computation is created, with the name of its step."""

import copy
import random

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tests.support.keyed_server import refusal

PARAM, DTYPE, LIMIT = OdlaStatus.INVALID_PARAM, OdlaStatus.UNSUPPORTED_DATATYPE, OdlaStatus.MEM_ERROR
WEIGHTS = np.ones((6, 5), np.float32)


def op(name, inputs, outputs, kind="relu", **fields):
    return {"name": name, "op": kind, "inputs": list(inputs), "outputs": list(outputs), **fields}


def model(name, inputs, outputs, kind="rows", **fields):
    return {"name": name, "model": kind, "inputs": inputs, "outputs": outputs, **fields}


def body(*steps, datatype="FP32", shape=(-1, 4), **fields):
    arguments = [{"name": "x", "datatype": datatype, "shape": shape}]
    return {"computation": {"arguments": arguments, "steps": list(steps), "outputs": {"y": "y"}, **fields}}


RELU = op("s", "x", "y")
MISTAKES = [
    (body(op("a", "y", "z"), op("b", "z", "y")), PARAM, "in a cycle: 'a' -> 'b' -> 'a'"),
    (body(op("s", "y", "y")), PARAM, "in a cycle: 's' -> 's'"),
    (body(op("s", "w", "y")), PARAM, "step 's': an input is the value 'w', which is no argument"),
    (body(op("s", "x", "z")), PARAM, "output 'y' is the value 'y', which"),
    (body(RELU, op("t", "x", "y")), PARAM, "step 't': the value 'y' is defined twice"),
    (body(RELU, op("s", "x", "z")), PARAM, "two steps are called 's'"),
    (body(op("s\n", "x", "y")), PARAM, r"'s\n' cannot name step 1"),
    (body(op("s", "x", "yz")), PARAM, "step 's': relu has 1 results here, but 2 are named"),
    (body(op("s", "xx", "y")), PARAM, "step 's': relu: takes 1 inputs"),
    (body(op("s", "x", "y", "rleu")), OdlaStatus.UNSUPPORTED_OP, "step 's': unknown op 'rleu'; did you mean relu"),
    (body(op("s", "x", "y", params={"slop": 1})), PARAM, "step 's': relu: "),
    (body(RELU, datatype="BYTES"), DTYPE, "step 's': relu: input"),
    (body(RELU, datatype="FP31"), DTYPE, "argument 'x' has the unknown datatype"),
    (body(RELU, shape=[-2]), PARAM, "argument 'x' has a negative dimension"),
    (body(op("", "x", "yi", "topk", params={"k": 5})), PARAM, "step 'topk#1': topk: "),
    (body(RELU | {"model": "rows"}), PARAM, "step 's': it needs either an op or a model"),
    (body(RELU | {"inputs": {"x": "x"}}), PARAM, "step 's': an op's inputs and outputs are lists"),
    (body(model("m", ["x"], ["y"])), PARAM, "step 'm': a model's inputs and outputs are objects"),
    (body(model("m", {"x": "x"}, {"y": "y"}, "nope")), OdlaStatus.FILE_NOT_EXIST, "unknown model: 'nope'"),
    (body(model("m", {"x": "x"}, {"y": "y"}, version=7)), OdlaStatus.FILE_NOT_EXIST, "'rows' version 7 is not found"),
    (body(model("m", {"z": "x"}, {"y": "y"})), PARAM, "step 'm': input 'z' is unknown"),
    (body(model("m", {}, {"y": "y"})), PARAM, "step 'm': input 'x' is missing"),
    (body(model("m", {"x": "x"}, {"z": "y"})), PARAM, "step 'm': output 'z' is unknown"),
    (body(model("m", {"x": "x"}, {"y": "y"}), datatype="FP64"), DTYPE, "must be FP32, but is FP64"),
    (
        body(op("top", "x", "vi", "topk", params={"k": 3}), model("m", {"x": "v"}, {"y": "y"})),
        PARAM,
        "step 'm': input 'x' of model 'rows' must have shape [-1, 4] (-1 is any size), but has [-1, 3]",
    ),
    (body(RELU, shape=[2**20, 2**10]), LIMIT, "step 's': the result is 4294967296 bytes"),
    (body(*[op("", "x", [f"v{at}"]) for at in range(1024)], RELU), LIMIT, "1025 steps; the limit is 1024"),
    (body(op("s", ["x"] * 1025, "y")), LIMIT, "1025 inputs or outputs in this step; the limit is 1024"),
    (body(RELU, outputs={}), PARAM, "at least one output"),
    (body(RELU, stpes=[]), PARAM, "unknown field `stpes`"),
    (body(RELU, format=2, new_field=0), OdlaStatus.UNSUPPORTED_OP, "has format 2, and this release reads format 1"),
]


@pytest.mark.parametrize(("asked", "status", "text"), MISTAKES, ids=[text for _, _, text in MISTAKES])
def test_a_mistake_is_named(server, asked, status, text):
    reply = server.http("POST", "/v1/computations", asked).json()
    assert text in reply["error"]
    assert reply["odla_status"] == status.wire_name


def layer(shape):
    def build(graph):
        (hidden,) = graph.run_op("relu", [graph.argument("x", "float32", shape)])
        return {"y": graph.run_op("fully_connected", [hidden, WEIGHTS], name="dense")[0]}

    return build


@pytest.mark.parametrize("shape", [(2, 4), (None, 4)])
def test_shapes_that_cannot_fit_are_refused_whatever_the_batch(pier, shape):
    assert refusal(PARAM, pier.computation, layer(shape)).startswith("step 'dense': fully_connected: ")


@pytest.mark.parametrize("shape", [(2, None), (None, None), None])
def test_shapes_that_may_fit_are_left_to_the_run(pier, shape):
    with pier.computation(layer(shape)) as computation:
        assert computation.run({"x": np.ones((2, 5), np.float32)})["y"].tolist() == [[5] * 6] * 2
        assert refusal(PARAM, computation.run, {"x": np.ones((2, 4), np.float32)}).startswith("step 'dense': ")


@pytest.mark.parametrize(
    ("kind", "shapes", "params", "hopeless"),
    [
        ("conv2d", [(-1, 3, -1, -1), (8, 4, 3, 3)], {}, True),
        ("matmul", [(-1, 4), (5, 6)], {}, True),
        ("swiglu", [(-1, 4), (-1, 5)], {}, True),
        ("topk", [(-1, 4)], {"k": 5}, True),
        ("rms_norm", [(-1, 4), (5,)], {}, True),
        ("rearrange", [(-1,)], {"shape": [101, 103]}, False),
        ("rearrange", [(-1, 3)], {"shape": [66, 5]}, False),
        ("conv2d", [(-1, -1, -1, -1), (8, 37, 900, 901)], {}, False),
    ],
)
def test_a_refusal_stands_only_if_no_free_size_has_a_part_in_it(server, kind, shapes, params, hopeless):
    arguments = [{"name": str(at), "datatype": "FP32", "shape": shape} for at, shape in enumerate(shapes)]
    step = op("s", [each["name"] for each in arguments], "yi" if kind == "topk" else "y", kind, params=params)
    reply = server.http("POST", "/v1/computations", body(step, arguments=arguments))
    assert ("stands for any size" in reply.body.decode(), reply.code) == ((True, 400) if hopeless else (False, 200))


def test_the_torch_backend_checks_each_step_of_a_run_too(on_device):
    with on_device.computation(layer(None)) as computation:
        assert "step 'dense': " in refusal(PARAM, computation.run, {"x": np.ones((2, 4), np.float32)})


def test_placeholders_say_what_they_are_not(pier):
    strays = []

    def build(graph):
        strays.append(x := graph.argument("x", np.float32))
        with pytest.raises(TypeError, match="cannot branch"):
            bool(x)
        assert "placeholder has no values" in refusal(PARAM, pier.run_op, "relu", [x])
        assert "step 'relu#1': " in refusal(DTYPE, graph.run_op, "relu", [np.array(["text"])])
        return {"y": strays[0]}

    pier.computation(build).free()
    assert "of another computation" in refusal(PARAM, pier.computation, build)
    assert "take one from it" in refusal(PARAM, pier.computation, lambda graph: {"y": graph.run_op("relu", [[1.0]])})
    assert "dict of placeholders" in refusal(
        PARAM, pier.computation, lambda graph: {"y": graph.infer("rows", {"x": WEIGHTS})}
    )
    assert "as a dict" in refusal(PARAM, pier.computation, lambda graph: graph.argument("x", np.float32))


def test_no_spoiled_description_is_our_fault(server):
    whole = body(op("top", "x", "vi", "topk", params={"k": 4}), model("m", {"x": "v"}, {"y": "y"}))
    whole["constants"] = [{"name": "c", "datatype": "INT32", "shape": [], "data": [2]}]
    odd = [None, True, -1, 0, 2**70, 1.5, "", "x", "y", "c", "3", "\ud800", [], ["x", "c"], [[]], {}, {"x": "i"}]
    draw, codes = random.Random(0), set()
    for _ in range(300):
        spoiled = place = copy.deepcopy(whole)
        while True:
            key = draw.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not (isinstance(place[key], dict | list) and place[key] and draw.random() < 0.9):
                break
            place = place[key]
        place[key] = draw.choice(odd)
        reply = server.http("POST", "/v1/computations", spoiled)
        codes.add(reply.code)
        if reply.code == 200:
            server.http("DELETE", f"/v1/computations/{reply.json()['id']}")
    assert {200, 400} <= codes <= {200, 400, 404, 413, 501}
