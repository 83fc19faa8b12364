"""ONNX's ops through a server: alone, as graphs and as steps of computations."""

import ml_dtypes
import numpy as np
import pytest

from tensorpier import OdlaStatus
from tests.support.keyed_server import KeyedServer, refusal, usage

X = np.arange(6, dtype=np.float32).reshape(2, 3)
INVALID, DATATYPE, MEMORY = OdlaStatus.INVALID_PARAM, OdlaStatus.UNSUPPORTED_DATATYPE, OdlaStatus.MEM_ERROR


def step(op, inputs, outputs, **params):
    return {"op": f"onnx.{op}", "inputs": inputs.split(), "outputs": outputs.split(), "params": params}


def counting_loop():
    arguments = [{"name": name, "datatype": kind} for name, kind in (("i", "INT64"), ("on", "BOOL"), ("sum", "INT64"))]
    return {"body": {"arguments": arguments, "steps": [step("Add", "sum i", "next")], "outputs": ["on", "next"]}}


def vast_rank():
    steps = [
        step("Constant", "", "rank", value_ints=[2**22]),
        step("ConstantOfShape", "rank", "shape", value=1),
        step("ConstantOfShape", "shape", "y"),
    ]
    return {"body": {"steps": steps, "outputs": ["y"]}}


def emptying_loop(shape):
    """Its second round would give an empty tensor to a kernel that crashes on one."""
    arguments = [*counting_loop()["body"]["arguments"][:2], {"name": "x", "datatype": "FP32", "shape": shape}]
    steps = [
        step("Constant", "", "one", value=[1.0]),
        step("InstanceNormalization", "x one one", "y"),
        step("Constant", "", "none", value=[False]),
        step("Compress", "y none", "next", axis=2),
    ]
    return {"body": {"arguments": arguments, "steps": steps, "outputs": ["on", "next"]}}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    tenants = {"ada": {"upload": True}, "bob": {"upload": True}, "guest": {}}
    flags = "--run-memory=64MiB", "--max-response=16MiB", "--max-run-seconds=1"
    with KeyedServer(tmp_path_factory.mktemp("onnx"), tenants, *flags) as running:
        yield running
        assert running.log().count(" is up on ") == 1


@pytest.mark.parametrize(
    ("op", "inputs", "params", "expected"),
    [
        ("ReduceSum", [X], {"keepdims": 0}, [np.float32(15)]),
        ("reducesum", [X], {"axes": [1], "opset": 11, "keepdims": False}, [X.sum(1)]),
        ("Clip", [X, None, np.float32(2)], {}, [np.minimum(X, 2)]),
        ("Cast", [X], {"to": ml_dtypes.bfloat16}, [X.astype(ml_dtypes.bfloat16)]),
        ("Cast", [X], {"to": "INT8"}, [X.astype(np.int8)]),
        ("Transpose", [X], {"perm": np.array([1, 0])}, [X.T]),
        ("ConstantOfShape", [[2]], {"value": np.uint8(7)}, [np.uint8([7, 7])]),
        ("ConstantOfShape", [[1]], {"value": -np.inf}, [np.float32([-np.inf])]),
        ("Constant", [], {"value": [[1, 2]]}, [np.int64([[1, 2]])]),
        ("Split", [X], {"axis": 1, "num_outputs": 3}, np.split(X, 3, 1)),
        ("Unique", [[2, 1, 2]], {"outputs": 2}, [np.int64([1, 2]), np.int64([1, 0])]),
        ("StringConcat", [["a"], [b"\xff"]], {}, [np.array([b"a\xff"], object)]),
        ("Binarizer", [X], {"threshold": 2}, [np.float32(X > 2)]),
        ("Loop", [np.int64(5), None, np.int64(0)], counting_loop(), [np.int64(10)]),
        ("Div", [np.int32([-(2**31), 7]), np.int32([-1, -1])], {}, [np.int32([-(2**31), -7])]),
        ("Mod", [np.int64([-(2**63), 7]), np.int64([-1, -2])], {}, [np.int64([0, -1])]),
    ],
)
def test_a_call_gives_the_result(pier, op, inputs, params, expected):
    for result, due in zip(pier.run_op(f"onnx.{op}", inputs, params), expected, strict=True):
        np.testing.assert_array_equal(result, due, strict=True)


def test_shapes_types_and_schemas_come_from_onnx(server, pier):
    assert pier.op_shapes("onnx.Conv", [(1, 3, 9, 9), (4, 3, 3, 3)], {"strides": [2, 2]}) == [(1, 4, 4, 4)]
    assert pier.op_shapes("onnx.NonZero", [(2, 3)]) == [(2, -1)]
    assert pier.op_dtypes("onnx.TopK", [np.float16, np.int64]) == [np.float16, np.int64]
    assert pier.op_dtypes("onnx.Clip", [np.int8, None, np.int8]) == [np.int8]
    assert "depends on" in refusal(OdlaStatus.UNSUPPORTED_OP, pier.op_shapes, "onnx.Squeeze", [(2, 1), (1,)])
    listed = {op["name"]: op for op in pier.ops()}
    assert listed["onnx.Gemm"] == server.http("GET", "/v1/ops/onnx.gemm").json()
    assert [(each["name"], each["optional"]) for each in listed["onnx.Gemm"]["inputs"]][1:] == [
        ("B", False),
        ("C", True),
    ]
    assert {each["name"]: each.get("default") for each in listed["onnx.Gemm"]["params"]}["alpha"] == 1
    assert "onnx.ReverseSequence" in listed
    assert "onnx.SequenceAt" not in listed


FILE = {"datatype": "FP32", "shape": [1], "data": [0], "external_data": [{"key": "location", "value": "weights"}]}


@pytest.mark.parametrize(
    ("op", "inputs", "params", "status", "phrase"),
    [
        ("Ad", [X], {}, OdlaStatus.UNSUPPORTED_OP, "onnx.Add"),
        ("Add", [X], {}, INVALID, "takes 2 inputs (A, B)"),
        ("Add", [X, None], {}, INVALID, "B cannot be left out"),
        ("Add", [X, X.T], {}, INVALID, "[2, 3], [3, 2]"),
        ("Add", [X, [1]], {}, DATATYPE, "FP32, INT64"),
        ("Erf", [X.astype(ml_dtypes.bfloat16)], {}, DATATYPE, "onnx.Erf: ONNX Runtime has no kernel for it with BF16"),
        ("Relu", [X], {"alpha": 1}, INVALID, "unknown param 'alpha'"),
        ("Relu", [X], {"opset": 99}, INVALID, "opset must be 7 to"),
        ("Gelu", [X], {"opset": 13}, OdlaStatus.UNSUPPORTED_OP, "opset 13 does not have it"),
        ("Softmax", [X], {"axis": 0.5}, INVALID, "axis must be of type int"),
        ("Softmax", [X], {"axis": -3}, INVALID, "axis"),
        ("Constant", [], {"value": FILE}, INVALID, "external_data"),
        ("Gather", [X, [2]], {}, INVALID, "the index 2, which is out of range"),
        ("Div", [[1], [0]], {}, INVALID, "by zero"),
        ("Mod", [[1], [0]], {}, INVALID, "by zero"),
        ("ConstantOfShape", [[2**40]], {}, MEMORY, "run_memory"),
        ("ConstantOfShape", [[2**23]], {}, MEMORY, "max_response"),
        ("Tile", [["x" * 10**5], [10**5]], {}, MEMORY, "run_memory"),
        ("MaxPool", [X[None]], {"kernel_shape": [1], "strides": [0]}, INVALID, "strides"),
        ("Loop", [np.int64(2**62), None, np.int64(0)], counting_loop(), OdlaStatus.TIMEOUT, "max_run_seconds"),
        ("AveragePool", [X[None]], {"kernel_shape": [2**32], "auto_pad": "SAME_UPPER"}, INVALID, "kernel_shape"),
        ("InstanceNormalization", [X[None, :, :0], X[:, 0], X[:, 0]], {}, INVALID, "must not be empty"),
        ("Loop", [np.int64([]), None, np.int64(0)], counting_loop(), INVALID, "must hold one element"),
        ("Loop", [np.int64(2), None, X[None, :1]], emptying_loop(None), INVALID, "shapes must be known"),
        ("Loop", [np.int64(2), None, X[None, :1]], emptying_loop([1, 1, 3]), INVALID, "{1,1,0}"),
        ("Split", [X], {"num_outputs": 2**32, "outputs": 2}, INVALID, "num_outputs must be"),
        ("Graph", [], vast_rank(), INVALID, "too large for sizes or axes"),
        ("RandomUniform", [], {"shape": [1], "low": np.nan}, INVALID, "low must not be above high"),
        ("Cast", [X], {"to": "FP16", "saturate": 2}, INVALID, "saturate must be from 0 to 1"),
        ("StringNormalizer", [["a"]], {"locale": "../locale"}, INVALID, "locale must be a name"),
        ("Unique", [np.empty((2**33, 0), np.float32)], {"axis": 0}, INVALID, "an empty tensor's other sizes"),
        ("Graph", [], {"body": {"steps": [step("Neg", "x", "y")], "outputs": ["y"]}}, INVALID, "'x' is no argument"),
    ],
)
def test_a_bad_call_is_refused_without_a_restart(keyed, op, inputs, params, status, phrase):
    with keyed.tenant("ada") as pier:
        assert phrase in refusal(status, pier.run_op, f"onnx.{op}", inputs, params)


def test_a_size_that_only_the_run_finds_obeys_run_memory(keyed):
    steps = [step("Abs", "n", "size"), step("ConstantOfShape", "size", "big"), step("ReduceSum", "big", "sum")]
    params = {"body": {"arguments": ["n"], "steps": steps, "outputs": ["sum"]}}
    with keyed.tenant("ada") as pier:
        assert "run_memory" in refusal(MEMORY, pier.run_op, "onnx.Graph", [[2**28]], params)
        assert pier.run_op("onnx.Graph", [[4]], params) == [0]


def chain(graph, length=20):
    value = graph.argument("x", np.float32, (None, 3))
    for _ in range(length):
        [value] = graph.run_op("onnx.Add", [value, np.float32(1)])
    return {"y": value}


def test_they_need_the_upload_right(keyed, tmp_path):
    with keyed.tenant("guest") as guest, keyed.tenant("ada") as ada, ada.computation(chain) as made:
        made.save(path := tmp_path / "chain.computation")
        for call, *arguments in (
            (guest.run_op, "onnx.Neg", [X]),
            (guest.op_shapes, "onnx.Neg", [(1,)]),
            (guest.op_dtypes, "onnx.Neg", [np.float32]),
            (guest.computation, path),
        ):
            assert "(upload)" in refusal(OdlaStatus.FAILURE, call, *arguments)
        assert usage(guest)["device_seconds"] == 0


def test_random_numbers_repeat_only_with_a_seed(keyed):
    def draws(params):
        with keyed.tenant("ada") as ada, keyed.tenant("bob") as bob:
            calls = [pier.run_op("onnx.RandomNormal", [], {"shape": [8], **params}) for pier in (ada, ada, bob)]
        return {drawn.tobytes() for [drawn] in calls}

    assert (len(draws({})), len(draws({"seed": 3}))) == (3, 1)


def test_a_branch_reads_the_graph_around_it(pier):
    branches = {
        f"{name}_branch": {"steps": [step(op, "x", "y")], "outputs": ["y"]}
        for name, op in (("then", "Neg"), ("else", "Sqrt"))
    }
    body = {"arguments": ["x", "c"], "steps": [step("If", "c", "y", **branches)], "outputs": ["y", "x", "y"]}
    for condition, due in ((True, -X), (False, np.sqrt(X))):
        np.testing.assert_allclose(pier.run_op("onnx.Graph", [X, np.bool_(condition)], {"body": body}), [due, X, due])


def test_a_computation_mixes_them_with_other_steps_and_names_the_one_that_fails(pier):
    def build(graph):
        x = graph.argument("x", np.float32, (None, 3))
        [shifted] = graph.run_op("onnx.Sub", [x, np.float32(2)])
        [positive] = graph.run_op("relu", [shifted])
        [total] = graph.run_op("onnx.ReduceSum", [positive], {"opset": 11, "axes": [0], "keepdims": 0})
        [scaled] = graph.run_op("onnx.Mul", [shifted, total])
        [turned] = graph.run_op("onnx.Reshape", [scaled, [3, 2]], name="turn")
        return {"shifted": shifted, "turned": graph.run_op("onnx.Neg", [turned])[0]}

    with pier.computation(build) as made:
        assert [each["shape"] for each in made.outputs] == [[-1, 3], [3, 2]]
        np.testing.assert_array_equal(made.run({"x": X})["turned"], -((X - 2) * [1, 2, 3]).reshape(3, 2))
        np.testing.assert_array_equal(made.run({"x": X[:1]}, outputs="shifted")["shifted"], X[:1] - 2)
        assert refusal(INVALID, made.run, {"x": X[:1]}).startswith("step 'turn': onnx.Reshape: ")

    def misfit(graph):
        return {"y": graph.run_op("onnx.MatMul", [chain(graph, 1)["y"], X], name="product")[0]}

    assert refusal(INVALID, pier.computation, misfit).startswith("step 'product': onnx.MatMul: ")


def test_intermediates_never_leave_onnx_runtime(keyed):
    def build(graph):
        [wide] = graph.run_op("onnx.Expand", [graph.argument("x", np.float32, ()), [2**10, 2**13]])
        return {"y": graph.run_op("onnx.ReduceMax", [wide], {"keepdims": 0})[0]}

    with keyed.tenant("ada") as pier, pier.computation(build) as made:
        assert made.run({"x": np.float32(3)})["y"] == 3  # though `wide` is over max_response


@pytest.mark.slow
def test_a_saved_computation_is_served_to_a_tenant_without_the_right(pier, tmp_path):
    (models := tmp_path / "models").mkdir()
    with pier.computation(chain) as made:
        made.save(models / "chain.computation")
    with KeyedServer(tmp_path, {"guest": {}}, "--models", models) as served, served.tenant("guest") as guest:
        np.testing.assert_array_equal(guest.infer("chain", {"x": X})["y"], X + 20)


@pytest.mark.slow
def test_a_kernel_that_cannot_be_interrupted_is_quarantined_for_its_sender_alone(tmp_path):
    image, params = np.ones((1, 1, 700, 700)), {"kernel_shape": [700, 700], "pads": [349] * 4}
    in_a_graph = {
        "body": {"arguments": ["x"], "steps": [step("MaxPool", "x", "y", kernel_shape=[1])], "outputs": ["y"]}
    }
    tenants = {"ada": {"upload": True}, "bob": {"upload": True}}
    with KeyedServer(tmp_path, tenants, "--max-run-seconds=0.3") as served, served.tenant("ada") as ada:
        for _ in range(3):
            refusal(OdlaStatus.TIMEOUT, ada.run_op, "onnx.MaxPool", [image], params)
        barred = refusal(OdlaStatus.UNRECOVERABLE_ERR, ada.run_op, "onnx.Graph", [X[None]], in_a_graph)
        assert "op onnx.MaxPool is quarantined" in barred
        np.testing.assert_array_equal(ada.run_op("onnx.Neg", [X]), [-X])
        with served.tenant("bob") as bob:
            np.testing.assert_array_equal(bob.run_op("onnx.Graph", [X[None]], in_a_graph), [X[None]])


def test_optimizers_neither_change_a_result_nor_compute_constants(keyed):
    def run(steps, x):
        return pier.run_op("onnx.Graph", [x], {"body": {"arguments": ["x"], "steps": steps, "outputs": ["y"]}})[0]

    large = np.full(2**18, 2)
    reciprocal = [step("Constant", "", "one", value=1), step("Div", "one x", "zero"), step("Mul", "zero x", "y")]
    vast = [step("Constant", "", "n", value=[2**27]), step("Abs", "n", "size"), step("ConstantOfShape", "size", "big")]
    with keyed.tenant("ada") as pier:
        assert not run(reciprocal, large).any()
        steps = [*vast, step("ReduceSum", "big", "sum"), step("CastLike", "sum x", "z"), step("Add", "x z", "y")]
        assert "run_memory" in refusal(MEMORY, run, steps, large)
