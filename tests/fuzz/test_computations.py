"""Spoiled descriptions, through the checks and the plan, and spoiled files."""

import asyncio
import base64
import io
import json
import zipfile
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import pytest

from tensorpier.protocol import tensors
from tensorpier.protocol.computations import read_computation
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.engine.computations import document
from tensorpier_server.engine.computations.checking import Lookups, check
from tensorpier_server.engine.computations.computation import Computation, Constants, Parts
from tensorpier_server.engine.computations.planning import OpSegment
from tensorpier_server.engine.computations.shapes import Kind
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.ops.builtin import OpLoadContext
from tensorpier_server.registry.ops.catalogue import OpCatalogue
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.backends import COMPUTATION, ONNX_RUNTIME
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.signature import Signature, TensorSpec
from tests.fuzz.mutations import EDGE_FLOATS, EDGE_INTEGERS, fuzz, mutate_bytes, mutate_text, mutate_value
from tests.ops.vector_cases import load_cases

MAX_RESPONSE = 2**28
OPS = OpCatalogue(OpLoadContext(None, None, False, None, MAX_RESPONSE), None, [], None)
OP_NAMES = [each.name for each in OPS]
FIELDS = [name for part in (document.Computation, document.Step, document.Argument) for name in part.__struct_fields__]
VALUES = ["x", "y", "w", "v", "i", "0", "1", "2", "out0"]
WORDS = [*FIELDS, *VALUES, "pair", "inner", "FP32", "FP16", "INT32", "INT64", "BOOL", "BYTES"]


def argument(name, shape, datatype="FP32"):
    return {"name": name, "datatype": datatype, "shape": shape}


def op(name, inputs, outputs, **params):
    return {"op": name, "inputs": list(inputs), "outputs": list(outputs), "params": params}


def described(arguments, *steps):
    outputs = [*steps[-1]["outputs"].values()] if "model" in steps[-1] else steps[-1]["outputs"]
    return {"format": 1, "arguments": arguments, "steps": list(steps), "outputs": {name: name for name in outputs}}


ATTENDING = described(
    [argument("x", [2, 1, 4]), argument("k", [2, 3, 4]), argument("v", [2, 3, 4])],
    op("rearrange", "k", "b"),
    op("attention", "xxxkv", "a", pos=1),
    op("swiglu", "bk", "y"),
)
GRAPHS = [
    (ATTENDING, {}),
    (
        described(
            [argument("x", [-1, 3]), argument("o", None) | {"optional": True}],
            op("topk", "s", "vi", k=2) | {"name": "best"},
            {"model": "pair", "version": 1, "inputs": {"a": "x", "b": "o"}, "outputs": {"sum": "s"}},
            op("fully_connected", "xw", "f"),
            op("gather", "fi", "y", axis=1),
        ),
        {"w": np.eye(3, dtype=np.float32)},
    ),
    (
        described(
            [argument("x", [2, 1, 4]), argument("k", None)],
            op("relu", "x", "r", slope=0.5),
            {"model": "inner", "inputs": {"x": "r", "k": "k", "v": "w"}, "outputs": {"y": "y"}},
        ),
        {"w": np.zeros((2, 3, 4), np.float32)},
    ),
    (
        described(
            [argument("x", [1, 3, 8, 8])],
            op("conv2d", "xw", "c", padding=1, stride=[1, 1], activation="relu"),
            op("max_pool2d", "c", "p", kernel_size=2),
            op("rearrange", "p", "r", shape=[4, 8]),
            op("matmul", "rm", "g"),
            op("softmax", "g", "s", axis=-1),
            op("rms_norm", "sn", "t"),
            op("cast", "t", "y", to="FP16"),
        ),
        {"w": np.ones((2, 3, 3, 3), np.float32), "m": np.ones((8, 2), np.float32), "n": np.ones(2, np.float32)},
    ),
]


def one_op(random):
    """A test vector as a computation. Some of its inputs are constants, and a few sizes are free."""
    case, arguments, constants = random.choice(load_cases()), [], {}
    for name, array in zip(map(str, range(len(case.inputs))), case.inputs, strict=True):
        if random.random() < 0.4:
            constants[name] = array = array.copy()
            if array.size and array.dtype.kind == "i" and random.random() < 0.3:
                edge = np.uint64(random.choice(EDGE_INTEGERS) % 2**64)
                array.flat[random.randrange(array.size)] = edge.astype(array.dtype)
        else:
            shape = [-1 if random.random() < 0.04 else size for size in array.shape]
            arguments.append(argument(name, shape, ElementType.of(array.dtype).name))
    step = op(case.op, map(str, range(len(case.inputs))), [f"out{at}" for at in range(len(case.outputs))])
    if random.random() < 0.3:
        struct = mutate_bytes(random, case.struct) if random.random() < 0.5 else case.struct
        step |= {"op": case.number, "params": case.extras, "param_struct": base64.b64encode(struct).decode()}
    else:
        step["params"] = case.params
    return described(arguments, step), constants


def change_a_number(random, whole):
    """This keeps the structure, and so gets as far as an op's rules."""
    holders = [each["shape"] or [] for each in whole["arguments"]] + [step.get("params", {}) for step in whole["steps"]]
    holders += [value for each in holders if isinstance(each, dict) for value in each.values() if type(value) is list]
    if holder := random.choice(holders):
        key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        edges = EDGE_FLOATS if isinstance(holder[key], float) else EDGE_INTEGERS
        holder[key] = random.choice([random.randint(-1, 9), random.randint(-1, 99), random.choice(edges)])


def spoiled_description(random):
    whole, constants = random.choice(GRAPHS) if random.random() < 0.3 else one_op(random)
    words, way, text = [*WORDS, *random.sample(OP_NAMES, 3)], random.random(), json.dumps(whole)
    if way < 0.1:
        return mutate_text(random, text, words).encode(errors="surrogatepass"), constants
    if way < 0.15:
        return mutate_bytes(random, text.encode()), constants
    whole = json.loads(text)
    step = random.choice(whole["steps"])
    if way < 0.3:
        whole = mutate_value(random, whole, words)
    elif way < 0.45:
        key = random.choice(list(step))
        step[key] = mutate_value(random, step[key], words)
    elif way < 0.5 and whole["arguments"]:
        random.choice(whole["arguments"])["datatype"] = random.choice(list(ElementType)).name
    else:
        for _ in range(random.choice([1, 1, 2, 3])):
            change_a_number(random, whole)
    return json.dumps(whole).encode(), constants


async def find_model(name, _version):
    if name == "inner":
        return await build(json.dumps(ATTENDING).encode(), {})
    if name != "pair":
        raise Cause.NOT_FOUND.error(f"unknown model {quoted(name)}")
    return pair()


@cache
def pair():
    a, b, total = (TensorSpec(name, ElementType.FP32, (-1, 3), name == "b") for name in ("a", "b", "sum"))
    description = Description(Signature({"a": a, "b": b}, {"sum": total}), RowVerdict.INDEPENDENT, "", ONNX_RUNTIME, {})
    return Model("pair", "1", description, ModelConfig(), Counters(), MAX_RESPONSE)


async def build(text, constants, turns=None):
    kinds = {name: Kind(array.dtype, array.shape, array) for name, array in constants.items()}
    lookups = Lookups(OPS, find_model, None, MAX_RESPONSE, turns or asyncio.Lock())
    graph, signature = await check(document.parse(text), kinds, lookups, False)
    description, parts = (
        Description(signature, RowVerdict.MIXED, "", COMPUTATION, {}),
        Parts(graph, Constants(None, None, {}), {}, None),
    )
    return Computation("it", "1", description, ModelConfig(), Counters(), MAX_RESPONSE, "a computation", parts)


def follow(plan, alive):
    """The values that are left at its end. No step may read one that is not there."""
    for stage in plan.stages:
        if isinstance(stage, OpSegment):
            assert alive >= set(stage.chunk(0).reads)
            steps = [(op.inputs, op.outputs, op.spent) for op in stage.ops]
        else:
            steps = [(stage.step.reads, stage.makes, stage.spent)]
        for reads, makes, spent in steps:
            assert alive >= set(reads)
            alive = (alive | set(makes)) - set(spent)
    return alive


def with_a_free_size(text):
    """For some descriptions without one, the same with a free size. The checks take for granted that it is not 0."""
    random, whole = Random(text), json.loads(text)
    shapes = [each.get("shape") or [] for each in whole.get("arguments", [])]
    places = [(shape, at) for shape in shapes for at, size in enumerate(shape) if (size or 0) > 0]
    if not places or any({-1, None}.intersection(shape) for shape in shapes) or random.random() < 0.7:
        return None
    shape, at = random.choice(places)
    shape[at] = -1
    return json.dumps(whole).encode()


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.get_loop().run_until_complete


def test_descriptions(run):
    def create_and_plan(given):
        computation = run(build(*given))
        signature, outputs = computation.signature, computation.graph.outputs
        json.dumps([spec.metadata() for spec in (*signature.inputs.values(), *signature.outputs.values())])
        brought = {*signature.inputs, *given[1]}
        for wanted, on_torch in ((frozenset(outputs), False), (frozenset([min(outputs)]), True)):
            left = follow(computation.plan_for(wanted, False, on_torch), brought)
            due = {outputs[name] for name in wanted}
            assert due <= left <= due | brought
        if (looser := with_a_free_size(given[0])) is not None:
            try:
                foretold = run(build(looser, given[1])).signature.outputs
            except OdlaError as refusal:
                pytest.fail(f"{looser} is refused, though a size fits it: {refusal}")
            for name, spec in signature.outputs.items():
                if None not in (spec.shape, told := foretold[name].shape):
                    assert all(-1 in two or two[0] == two[1] for two in zip(told, spec.shape, strict=True)), looser

    for whole, constants in GRAPHS:
        create_and_plan((json.dumps(whole).encode(), constants))
    fuzz(spoiled_description, create_and_plan, inputs=1000)


def test_many_checks_of_one_party_take_one_turn_between_them(run):
    async def turns_of_another(checks):
        turns, count = asyncio.Lock(), 0
        all_checks = asyncio.gather(*(build(json.dumps(ATTENDING).encode(), {}, turns) for _ in range(checks)))
        while not all_checks.done():
            count += 1
            await asyncio.sleep(0)
        return count

    assert run(turns_of_another(50)) >= 50 * len(ATTENDING["steps"])


@cache
def released_members():
    with zipfile.ZipFile(Path(__file__).parents[1] / "computations/format-1.computation") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def archive_of(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return file.getvalue()


@cache
def whole_archive(compression):
    return archive_of(released_members(), compression)


def spoiled_file(random):
    members, way = dict(released_members()), random.random()
    name = random.choice([*members, "constants.json", "constants.json"])
    if way < 0.5:
        return mutate_bytes(random, whole_archive(random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])))
    if way < 0.53:
        del members[name]
    elif way < 0.6 or not name.endswith(".json"):
        members[name] = mutate_bytes(random, members[name])
    elif way < 0.7:
        text = mutate_text(random, members[name].decode(), WORDS)
        members[name] = text.encode(random.choice(["utf-8", "utf-8", "utf-16"]), "surrogatepass")
    else:
        members[name] = json.dumps(mutate_value(random, json.loads(members[name]), WORDS)).encode()
    return archive_of(members)


def test_files(tmp_path):
    path = tmp_path / "spoiled.computation"

    def read(data):
        path.unlink(missing_ok=True)  # ext4 flushes a file that is written over
        path.write_bytes(data)
        description, constants = read_computation(path)
        assert isinstance(json.loads(description.decode()), dict)  # as the SDK sends it
        for name, array in constants.items():
            assert isinstance(name.encode(), bytes)
            tensors.from_raw(name, ElementType.of(array.dtype), array.shape, tensors.to_raw(array))
        document.ordered_steps(document.parse(description), constants)

    assert Cause.NOT_FOUND not in fuzz(spoiled_file, read, inputs=1000)
