"""Seeded ways to make a valid call hostile."""

import math

import ml_dtypes
import numpy as np

INTEGERS = [0, 1, -1, 2, 3, -2, 5, 9, 100, 65536, 2**24 + 1, 2**30, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1e-40, 1e-9, 1e4, -1e4, 3e9, -3e9, 1e19, 3e38, -3e38]
NOT_FINITE = [math.nan, math.inf, -math.inf]
TYPES = ["?", "i1", "u1", "i2", "i8", "u8", "f2", "f8", ml_dtypes.bfloat16, "c8"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def _with_extreme_values(rng, array):
    if array.dtype.kind in "iu":
        array = array.astype(pick(rng, [array.dtype, np.int64]))
        extremes = np.array([*INTEGERS, 2**32, 2**63 - 1, -(2**63)])
    else:
        array, extremes = array.copy(), np.array(FLOATS + NOT_FINITE * 3)
    if array.size:
        count = pick(rng, [1, 2, 6, array.size, array.size * 8])
        values = rng.choice(extremes, pick(rng, [1, count]))
        array.flat[rng.integers(array.size, size=count)] = values.astype(array.dtype)
    return array


def _resized(array, shape):
    if 0 in shape:
        return np.empty(shape, array.dtype) if math.prod(filter(None, shape)) < 2**55 else array
    return np.resize(array, shape) if math.prod(shape) < 1 << 16 else array


def _with_another_shape(rng, array):
    shape = list(array.shape)
    way = rng.integers(4)
    if way == 0 or not shape:
        shape.insert(rng.integers(len(shape) + 1), pick(rng, [1, 1, 2]))
    elif way == 1:
        del shape[rng.integers(len(shape))]
    else:
        axis = rng.integers(len(shape))
        shape[axis] = pick(rng, [0, 1, max(shape[axis] - 1, 0), shape[axis] + 1])
    return _resized(array, shape)


def spoil_one_input(rng, inputs):
    position = rng.integers(len(inputs))
    array = inputs[position]
    way = rng.random()
    if way < 0.6:
        array = _with_extreme_values(rng, array)
    elif way < 0.85:
        array = _with_another_shape(rng, array)
    elif array.dtype.kind != "c":
        array = array.astype(pick(rng, TYPES))
    return [*inputs[:position], array, *inputs[position + 1 :]]


def spoil_shapes_together(rng, inputs):
    """Sizes that were equal stay equal, which gets past the checks between inputs. Beside a 0, some grow huge."""
    sizes = sorted({size for array in inputs for size in array.shape})
    if not sizes:
        return inputs
    changes = {pick(rng, sizes): pick(rng, [0, 0, 1, 2, 17, 70])}
    if 0 in changes.values():
        changes = {pick(rng, sizes): pick(rng, [2**20, 2**31 - 1, 2**40]) for _ in range(rng.integers(3))} | changes
    return [_resized(array, [changes.get(size, size) for size in array.shape]) for array in inputs]


def spoil_params(rng, schema, params):
    if not schema["params"]:
        return params
    param = pick(rng, schema["params"])
    extremes = FLOATS + NOT_FINITE if param["type"].startswith("float") else INTEGERS
    old = params.get(param["name"], param.get("default"))
    if isinstance(old, list) and old:
        new = list(old)
        new[rng.integers(min(len(new), pick(rng, [1, 3, 99])))] = pick(rng, extremes)
    elif "choices" in param and rng.random() < 0.8:
        new = pick(rng, list(param["choices"]))
    else:
        new = not old if param["type"] == "bool" else pick(rng, extremes)
    return {**params, param["name"]: new}


def spoil_struct(rng, struct):
    if rng.random() < 0.3 or len(struct) < 4:
        return (struct + b"\xff")[: rng.integers(len(struct) + 2)]
    word = pick(rng, [np.int32(pick(rng, INTEGERS)), np.float32(pick(rng, FLOATS + NOT_FINITE))]).tobytes()
    at = 4 * rng.integers(len(struct) // 4)
    return struct[:at] + pick(rng, [word, word, rng.bytes(4)]) + struct[at + 4 :]
