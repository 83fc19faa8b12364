"""The soak's models, and what numpy says that they answer. Whole numbers keep every result exact."""

import numpy as np

from tests.support import onnx_models
from tests.support.onnx_models import FLOAT, INT64, node, value

WIDTH = 256
TABLES = [f"table{number}" for number in range(8)]
TABLE_ROWS = 4 * 2**20
TABLE_BYTES = 4 * TABLE_ROWS
_PRODUCTS = 8
_PADDING = 'parameters { key: "pad_inputs" value: { string_value: "x=0" } }\n'


def numbers(random, *shape):
    """No two requests are alike, so an answer that reaches the wrong caller is a wrong answer."""
    return random.integers(1, 2**20, shape).astype(np.float32)


def triple(x):
    return {"y": 3 * x}


def rotate(x):
    return {"y": np.roll(x, -_PRODUCTS, -1)}


def look_up(table, ids):
    return {"y": (ids + TABLES.index(table) * TABLE_ROWS // 2).astype(np.float32)}


def _rotator(copies):
    """Rotates each row by matrix products, on so many copies of it, which set its cost."""
    nodes = [node("Unsqueeze", ["x", "inner"], ["row"]), node("Sub", ["row", "offsets"], ["m0"])]
    nodes += [node("MatMul", [f"m{step}", "turn"], [f"m{step + 1}"]) for step in range(_PRODUCTS)]
    nodes += [node("ReduceMax", [f"m{_PRODUCTS}", "inner"], ["y"], keepdims=0)]
    return onnx_models.model(
        nodes,
        [value("x", FLOAT, ["batch", WIDTH])],
        [value("y", FLOAT, ["batch", WIDTH])],
        offsets=np.arange(copies, dtype=np.float32).reshape(copies, 1),
        turn=np.roll(np.eye(WIDTH, dtype=np.float32), 1, 0),
        inner=np.array([1]),
    )


def _table(name):
    inputs, outputs = [value("ids", INT64, ["batch"])], [value("y", FLOAT, ["batch"])]
    table = look_up(name, np.arange(TABLE_ROWS))["y"]
    return onnx_models.model([node("Gather", ["table", "ids"], ["y"])], inputs, outputs, table=table)


def _write(folder, name, built, config=""):
    onnx_models.save(built, folder / name / "1/model.onnx")
    if config:
        (folder / name / "config.pbtxt").write_text(config)


def write_for_mix(folder):
    _write(folder, "triple", onnx_models.scale(3))
    _write(folder, "padded", onnx_models.scale(3), _PADDING)
    # Under two names, so that the sizes of their runs show that one was merged and the other sliced.
    _write(folder, "merged", _rotator(32))
    _write(folder, "sliced", _rotator(512))
    for name in ("lookup", "spin", "fragile"):
        _write(folder, name, getattr(onnx_models, name)())
    for name in TABLES:
        _write(folder, name, _table(name))


def write_for_overload(folder):
    _write(folder, "triple", onnx_models.scale(3))
    _write(folder, "merged", _rotator(1024))
    _write(folder, "unmerged", _rotator(1024), "max_batch_size: 0\n")
