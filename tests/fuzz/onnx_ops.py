"""Spoils ONNX's node tests, and runs them as a worker would, in child processes that may die.

`python -m tests.fuzz.onnx_ops SEED COUNT [OP...]` tries COUNT calls of each op, and prints those that were not refused
or run cleanly. Each tensor ends at a page that cannot be touched, so that a read or write beyond it is a crash.
"""

import contextlib
import ctypes
import faulthandler
import math
import mmap
import os
import pickle
import random
import resource
import signal
import sys
from collections import defaultdict
from functools import cache

import numpy as np

from tensorpier import OdlaError
from tensorpier.protocol.op_call import op_call, without_absent
from tensorpier_server.backends.onnx.ops import runner
from tensorpier_server.backends.onnx.ops.inference import InferenceRunner
from tensorpier_server.registry.ops.onnx import parsing, schemas
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.onnx_programs import Operand, Program, ProgramQuery, ProgramRun
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Scope, time_limit
from tests.support.onnx_cases import Case, node_cases

INTEGERS = [
    0,
    0,
    -1,
    -1,
    1,
    2,
    3,
    -2,
    -3,
    5,
    -7,
    64,
    10**5,
    2**31 - 1,
    2**31,
    -(2**31),
    2**32,
    2**62,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -1.0, 0.5, 2.0, 1e-30, 1e5, 1e10, -1e10, 1e30, np.inf, -np.inf, np.nan]
STRINGS = ["", "x", "SAME_UPPER", "SAME_LOWER", "VALID", "reflect", "wrap", "edge", "cubic", "linear", "max", "reverse"]
DTYPES = [np.float32, np.float64, np.float16, np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64, np.bool_]
DEVICE = Device("cpu", "cpu", 1, 2**32, 2**25)
STALE = 0xA5
INTERRUPT_SECONDS, HANG_SECONDS = 0.3, 3


def seeds():
    """By op. ONNX has no test of some."""
    x, by_op = np.ones((2, 3), np.float32), defaultdict(list)
    rois = [np.ones((1, 2, 6, 6), np.float32), np.array([[0, 1, 1, 4, 4]], np.float32)]
    weights = {"coefficients": [1.0] * 6, "intercepts": [0.0, 1.0]}
    vectors = {
        "support_vectors": [1.0] * 6,
        "coefficients": [1.0, -1.0],
        "rho": [0.0],
        "kernel_params": [1.0, 0.0, 2.0],
    }
    tree = {"nodes_nodeids": [0, 1, 2], "nodes_treeids": [0] * 3, "nodes_featureids": [0] * 3}
    tree |= {"nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_values": [0.5] * 3}
    tree |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    leaves = {"nodeids": [1, 2], "treeids": [0, 0], "ids": [0, 1], "weights": [1.0, 2.0]}
    more = [
        ("CategoryMapper", [np.arange(3)], {"cats_int64s": [0, 1], "cats_strings": ["a", "b"]}),
        ("FeatureVectorizer", [x, x], {"inputdimensions": [3, 3]}),
        ("Imputer", [x], {"imputed_value_floats": [1.0]}),
        ("LinearClassifier", [x], weights | {"classlabels_ints": [0, 1]}),
        ("LinearRegressor", [x], weights | {"targets": 2}),
        ("MaxRoiPool", rois, {"pooled_shape": [2, 2]}),
        ("Multinomial", [x], {"sample_size": 2}),
        ("Normalizer", [x], {}),
        ("OneHotEncoder", [np.arange(3)], {"cats_int64s": [0, 1]}),
        ("Scaler", [x], {"scale": [1.0], "offset": [1.0]}),
        ("SVMClassifier", [x], vectors | {"classlabels_ints": [0, 1], "vectors_per_class": [1, 1]}),
        ("SVMRegressor", [x], vectors | {"n_supports": 2}),
        (
            "TreeEnsembleClassifier",
            [x],
            tree | {f"class_{k}": v for k, v in leaves.items()} | {"classlabels_int64s": [0, 1]},
        ),
        ("TreeEnsembleRegressor", [x], tree | {f"target_{k}": v for k, v in leaves.items()} | {"n_targets": 2}),
        *((op, [], {"shape": [2, 3]}) for op in ("RandomNormal", "RandomUniform")),
        *((op, [x], {}) for op in ("RandomNormalLike", "RandomUniformLike")),
    ]
    for case in (*node_cases(), *(Case(op, f"onnx.{op}", inputs, params) for op, inputs, params in more)):
        if all(each is None or each.size < 20_000 for each in case.inputs):
            by_op[case.op].append(case)
    return by_op


def spoiled(cases, rng):
    case = rng.choice(cases)
    op, inputs, params = schemas.find(case.op), list(case.inputs), dict(case.params)
    if params.get("opset", 0) > schemas.default_opset(op):
        del params["opset"]
    declared = _attributes_of(op)
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        present, choice = [at for at, each in enumerate(inputs) if each is not None], rng.random()
        if choice < 0.35 and declared:
            param = rng.choice(declared)
            params[param["name"]] = _attribute(param["type"], params.get(param["name"]), rng)
        elif choice < 0.4:
            params["opset"] = rng.randint(7, 28) if not schemas.domain_of(op) else rng.randint(1, 5)
        elif choice < 0.43:
            params["outputs"] = rng.randint(1, 4)
        elif not present:
            continue
        elif choice < 0.47:
            inputs.insert(rng.randint(1, len(inputs)), rng.choice([None, inputs[rng.choice(present)]]))
        elif choice < 0.5:
            inputs[rng.choice(present)] = None
        elif choice < 0.56:
            old, new = inputs[rng.choice(present)].dtype, rng.choice(DTYPES)
            inputs = [x.astype(new) if x is not None and x.dtype == old and old.kind in "fiub" else x for x in inputs]
        elif choice < 0.59:
            inputs = [x if x is None else _revalued(x, rng) for x in inputs]
        elif choice < 0.66:  # an axis that several inputs share
            old, new = rng.choice([*inputs[rng.choice(present)].shape, 1]), rng.choice([0, 0, 1, 7])
            inputs = [
                x if x is None else _resized(x, [new if size == old else size for size in x.shape]) for x in inputs
            ]
        else:
            at = rng.choice(present)
            inputs[at] = (_reshaped if choice < 0.82 else _revalued)(inputs[at], rng)
    constants = rng.choice([(), (), range(1, 99), range(99)])  # which ONNX Runtime reads as it makes the session
    return case.op, inputs, params, constants


@cache
def _attributes_of(op):
    return [each for each in schemas.describe(op)["params"] if each["name"] not in ("opset", "outputs", "absent")]


def _attribute(kind, old, rng):
    pool = {"int": INTEGERS, "float": FLOATS, "string": STRINGS}.get(kind.removesuffix("s"))
    if kind == "tensor" and old is not None:
        return rng.choice([_reshaped, _revalued])(old, rng)
    if kind == "graph" and old is not None:
        return _body(old, rng)
    if pool is None or rng.random() < 0.05:
        return None
    if not kind.endswith("s"):
        return rng.choice(pool) if not old or kind != "string" else rng.choice([rng.choice(pool), old[1:], old[:-1]])
    if old and rng.random() < 0.75:
        at = rng.randrange(len(old))
        return [*old[:at], *rng.choice([[rng.choice(pool)]] * 5 + [[], [old[at]] * 2]), *old[at + 1 :]]
    return [
        rng.choice([1 if kind == "ints" else pool[0], rng.choice(pool)])
        for _ in range(rng.choice([0, 1, 2, 2, 3, 4, 4]))
    ]


def _body(old, rng):
    part = rng.choice(["arguments", "outputs"])
    items = list(old[part])
    at = rng.randrange(len(items) + 1)
    if part == "outputs":
        new = rng.choice([*old["outputs"], *(each["name"] for each in old["arguments"]), "y"])
    else:
        new = dict(items[at % len(items)]) if items else {"name": "more", "datatype": "FP32"}
        new |= rng.choice([{"datatype": "INT64"}, {"shape": []}, {"shape": [0]}, {"shape": [7, None]}])
    items[at : at + 1] = rng.choice([[new], [new], [], [new, new]])
    return old | {part: items}


def _resized(array, shape):
    if math.prod(shape) > 2**15:
        return array
    return np.resize(array, shape) if array.size else np.full(shape, "" if array.dtype.hasobject else 0, array.dtype)


def _reshaped(array, rng):
    shape, at = list(array.shape), rng.randint(0, max(array.ndim - 1, 0))
    size = rng.choice([0, 0, 1, 2, 9, 2**20 * (not array.size)])
    shape[at : at + 1] = rng.choice([[size], [size], [size], [], [*shape[at : at + 1], size]])
    if 0 in shape and rng.random() < 0.15:
        shape[rng.choice([at for at, size in enumerate(shape) if size] or [slice(0, 0)])] = (
            2**20 if any(shape) else [2**20]
        )
    if 0 not in shape and max(shape, default=0) >= 2**20:
        return array
    return _resized(array, rng.choice([shape] * 9 + [shape[:1], []]) if max(shape, default=0) < 2**20 else shape)


def _revalued(array, rng):
    if not array.size or array.dtype.hasobject:
        return array
    array, value = array.copy(), np.array(rng.choice(INTEGERS if array.dtype.kind in "iub" else FLOATS))
    array.reshape(-1)[rng.choice([slice(None), rng.randrange(array.size)])] = value.astype(array.dtype)
    return array


def before_a_hole(shape, dtype):
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, length + 16 * mmap.PAGESIZE), np.uint8)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + length), 16 * mmap.PAGESIZE, 0)
    # Vectorized kernels read up to a register beyond a tensor.
    start = (length - size) // 64 * 64
    memory[start:length] = STALE
    return memory[start : start + size].view(dtype).reshape(shape)


def _guarded(array):
    if array.dtype.hasobject:
        return np.array([x.encode() if isinstance(x, str) else x for x in array.flat], object).reshape(array.shape)
    place = before_a_hole(array.shape, array.dtype)
    place[...] = array
    return place


def attempt(programs, op, inputs, params, constants):
    """What is wrong with the outcome, if anything."""
    try:
        call, inputs = without_absent(op_call(op, params, None), inputs)
        given = {str(at): _guarded(each) for at, each in enumerate(inputs)}
        before = [x.tobytes() for x in given.values()]
        nodes, outputs = parsing.parse(schemas.find(op), call.params, list(given))
        with time_limit(INTERRUPT_SECONDS) as interrupt:
            scope = Scope(interrupt, before_a_hole, PrepackCache())
            for free in (None, -1):
                operands = {k: Operand(x.dtype, free and (free,) * x.ndim) for k, x in given.items()}
                with contextlib.suppress(OdlaError):
                    InferenceRunner().run({}, (), ProgramQuery(nodes, operands, outputs), scope)
            held = {name: x for name, x in given.items() if int(name) in constants and not x.dtype.hasobject}
            run = ProgramRun(0, pickle.dumps(Program(nodes, held, outputs)))
            results = programs.run({name: x for name, x in given.items() if name not in held}, outputs, run, scope)
    except OdlaError as error:
        return "memory" if "bad_alloc" in str(error) else ""  # which only this process's own limit has refused
    except Exception as failure:
        return repr(failure)[:200]
    if before != [x.tobytes() for x in given.values()]:
        return "changed"
    stale = bytes([STALE]) * 4
    return "unwritten" if any(not x.dtype.hasobject and stale in x.tobytes() for x in results.values()) else ""


def faults(cases, seed, count):
    """Yields each call that crashed, hung, raised what no client may see, or returned memory that it did not write."""

    def call(number):
        with np.errstate(all="ignore"):
            return spoiled(cases, random.Random(f"{seed} {cases[0].op} {number}"))

    progress, start = np.frombuffer(mmap.mmap(-1, 8), np.int64), 0
    while start < count:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                _try_calls(map(call, range(start, count)), start, progress, writing)
            finally:
                os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            fault = pipe.read()
        if os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
            fault = signal.Signals(os.WTERMSIG(status)).name
        start = int(progress[0]) + 1
        if fault:
            yield fault, call(start - 1)


def _try_calls(calls, start, progress, pipe):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with open("/proc/self/statm") as statm:  # noqa: PTH123
        mapped = int(statm.read().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, mapped + 2**30))
    runner._LARGE_BYTES = 0  # so that the results go where `before_a_hole` says
    programs, peak = runner.ProgramRunner(DEVICE, 2**24), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    progress[0] = start
    for progress[0], call in enumerate(calls, start):
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        fault = attempt(programs, *call)
        if not fault and resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak > 400 * 1024:
            fault = "memory"
        if fault:
            os.write(pipe, fault.encode())
            return


def shown(array):
    if array is None:
        return "None"
    return f"{array.dtype}{list(array.shape)}" + (
        f"={[x if isinstance(x, str | int) else float(f'{x:.3g}') for x in array.ravel().tolist()]}"
        if 0 < array.size <= 8
        else _extremes(array)
    )


def _extremes(array):
    return f"({array.min():g}..{array.max():g})" if array.size and array.dtype.kind in "fiu" else ""


def main(seed, count, *ops):
    chosen = {op: cases for op, cases in sorted(seeds().items()) if not ops or op.removeprefix("onnx.") in ops}
    for op, cases in chosen.items():
        for fault, (_, inputs, params, constants) in faults(cases, seed, int(count)):
            print(op, fault, constants, *map(shown, inputs), str(params)[:700], flush=True)
    print(len(chosen) * int(count), "calls")


if __name__ == "__main__":
    main(*sys.argv[1:])
