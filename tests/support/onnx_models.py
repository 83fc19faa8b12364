"""Small real ONNX models, each built to show one behaviour."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tensorpier import ElementType

ENDLESS = 2**62
ENDLESS_SPIN = {"inputs": [{"name": "steps", "datatype": "INT64", "shape": [], "data": [ENDLESS]}]}
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
OPEN_TYPES = [element for element in ElementType if element.in_open_protocol]
ONNX_TYPES = [*OPEN_TYPES, ElementType.FP8E4M3, ElementType.FP8E5M2]
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)

node, value = helper.make_node, helper.make_tensor_value_info


def model(nodes, inputs, outputs, **constants):
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def save(built, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(built, path)


def identity(element=ElementType.FP32, shape=None):
    kind = helper.np_dtype_to_tensor_dtype(element.dtype)
    return model([node("Identity", ["x"], ["y"])], [value("x", kind, shape)], [value("y", kind, shape)])


def scale(factor):
    rows = ["batch", "length"]
    return model(
        [node("Mul", ["x", "factor"], ["y"])],
        [value("x", FLOAT, rows)],
        [value("y", FLOAT, rows)],
        factor=np.float32(factor),
    )


def add_and_subtract():
    rows = ["batch", 3]
    return model(
        [node("Add", ["a", "b"], ["sum"]), node("Sub", ["a", "b"], ["difference"])],
        [value("a", FLOAT, rows), value("b", FLOAT, rows)],
        [value("sum", FLOAT, rows), value("difference", FLOAT, rows)],
    )


def softmax(axis):
    rows = ["batch", "length"]
    nodes = [node("Softmax", ["x"], ["y"], axis=axis, name="normalise")]
    return model(nodes, [value("x", FLOAT, rows)], [value("y", FLOAT, rows)])


def lookup():
    nodes = [node("Gather", ["table", "ids"], ["vectors"])]
    return model(nodes, [value("ids", INT64, ["batch"])], [value("vectors", FLOAT, ["batch", 4])], table=TABLE)


def detector():
    """Returns the candidates whose first number is positive, on an axis misleadingly called `batch`."""
    nodes = [
        node("Reshape", ["candidates", "flat"], ["rows"]),
        node("Gather", ["rows", "zero"], ["scores"], axis=1),
        node("Greater", ["scores", "threshold"], ["found"]),
        node("Compress", ["rows", "found"], ["findings"], axis=0),
    ]
    inputs, outputs = [value("candidates", FLOAT, ["batch", 3, 6])], [value("findings", FLOAT, ["batch", 6])]
    return model(nodes, inputs, outputs, flat=np.array([-1, 6]), zero=np.int64(0), threshold=np.float32(0))


def branching(then_node):
    """Runs `then_node`, from `x` to `branch`, inside an If, where no proof can follow it."""
    branch = helper.make_graph([then_node], "branch", [], [value("branch", FLOAT, None)])
    nodes = [node("If", ["always"], ["y"], then_branch=branch, else_branch=branch, name="choose")]
    return model(nodes, [value("x", FLOAT, ["batch", 2])], [value("y", FLOAT, ["batch", 2])], always=np.True_)


def spin():
    """Counts to `steps`, one loop iteration at a time."""
    body = helper.make_graph(
        [node("Identity", ["go_on"], ["still"]), node("Add", ["so_far", "one"], ["next"])],
        "step",
        [value("step", INT64, []), value("go_on", TensorProto.BOOL, []), value("so_far", INT64, [])],
        [value("still", TensorProto.BOOL, []), value("next", INT64, [])],
    )
    nodes = [node("Loop", ["steps", "always", "zero"], ["count"], body=body)]
    inputs, outputs = [value("steps", INT64, [])], [value("count", INT64, [])]
    return model(nodes, inputs, outputs, always=np.True_, zero=np.int64(0), one=np.int64(1))


def fill():
    """Returns zeros of the shape that it is given."""
    return model([node("ConstantOfShape", ["shape"], ["y"])], [value("shape", INT64, [1])], [value("y", FLOAT, ["n"])])


def fill_request(count):
    return {"inputs": [{"name": "shape", "datatype": "INT64", "shape": [1], "data": [count]}]}


def unloadable():
    return model([node("NoSuchOp", ["x"], ["y"])], [value("x", FLOAT, [])], [value("y", FLOAT, [])])


def fragile():
    """Aborts the process when `x` is empty: a GRU then gets an empty sequence, from a node that no guard follows."""
    fatal = [
        node("RandomUniform", [], ["nothing"], shape=[0, 1, 1]),
        node("GRU", ["nothing", "weights", "weights"], ["never"], hidden_size=1),
    ]
    branches = {
        "then_branch": helper.make_graph([node("Neg", ["x"], ["fine"])], "fine", [], [value("fine", FLOAT, None)]),
        "else_branch": helper.make_graph(fatal, "fatal", [], [value("never", FLOAT, None)]),
    }
    nodes = [
        node("Size", ["x"], ["size"]),
        node("Cast", ["size"], ["any"], to=TensorProto.BOOL),
        node("If", ["any"], ["y"], **branches),
    ]
    return model(nodes, [value("x", FLOAT, None)], [value("y", FLOAT, None)], weights=np.ones((1, 3, 1), np.float32))


def weighty(megabytes, answer):
    """Answers `answer` for any index into its table."""
    table = np.full(megabytes * 2**18, answer, np.float32)
    nodes = [node("Gather", ["table", "ids"], ["y"])]
    return model(nodes, [value("ids", INT64, ["batch"])], [value("y", FLOAT, ["batch"])], table=table)


def slow_rows(products=8, width=256):
    """Takes some milliseconds for each row of [length, width]."""
    nodes = [node("MatMul", [f"m{step}", "turn"], [f"m{step + 1}"]) for step in range(products)]
    nodes += [node("ReduceMax", [f"m{products}", "inner"], ["y"], keepdims=0)]
    inputs, outputs = [value("m0", FLOAT, ["batch", "length", width])], [value("y", FLOAT, ["batch", width])]
    return model(nodes, inputs, outputs, turn=np.roll(np.eye(width, dtype=np.float32), 1, 0), inner=np.array([1]))


def slow_to_load(products=40, size=1024):
    """Its constants take many large matrix products to fold."""
    nodes = [node("ConstantOfShape", ["size"], ["m0"])]
    nodes += [node("MatMul", [f"m{step}", f"m{step}"], [f"m{step + 1}"]) for step in range(products)]
    nodes += [node("ReduceSum", [f"m{products}"], ["total"], keepdims=0), node("Add", ["x", "total"], ["y"])]
    return model(nodes, [value("x", FLOAT, [1])], [value("y", FLOAT, [1])], size=np.array([size, size]))


def write_collection(folder):
    """The models of the server that most tests share."""
    flat = {
        **{f"identity_{element.name.lower()}": identity(element) for element in ONNX_TYPES},
        "rows": identity(shape=["batch", 4]),
        "pair": add_and_subtract(),
        "softmax_within": softmax(1),
        "softmax_across": softmax(0),
        "lookup": lookup(),
        "detector": detector(),
        "unproved": branching(node("Neg", ["x"], ["branch"])),
        "spin": spin(),
        "fill": fill(),
    }
    for name, built in flat.items():
        save(built, folder / f"{name}.onnx")
    for version in (1, 2, 10):
        save(scale(version), folder / f"scale/{version}/model.onnx")
    merging = "max_batch_size: 8\ndynamic_batching { }\n"
    configured = {
        "declared": (flat["unproved"], merging),
        "declared_mixing": (softmax(0), merging),
        "declared_wrongly": (branching(node("Concat", ["x", "x"], ["branch"], axis=0)), merging),
        "limited": (flat["unproved"], "max_batch_size: 4"),
        "labelled": (flat["rows"], 'max_batch_size: 8 output { name: "y" label_filename: "labels.txt" }'),
        "opted_out": (scale(1), "max_batch_size: 0"),
    }
    for name, (built, config) in configured.items():
        save(built, folder / name / "1/model.onnx")
        (folder / name / "config.pbtxt").write_text(config)
    (folder / "labelled/labels.txt").write_text("émeu\nsea: lion\n\n", "utf-8")
    (folder / "corrupt.onnx").write_bytes(b"this is not a model")
