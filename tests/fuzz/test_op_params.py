"""Every op's params, from the wire through its shape and dtype functions. The op's schema is the second reading."""

import json
import pickle
import re
import struct
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorpier import ElementType, OdlaError
from tensorpier.protocol.op_call import checked_shapes
from tensorpier_server.ops.registry import builtin_ops
from tensorpier_server.ops.user.definition import load_user_op
from tensorpier_server.registry.ops.calls import op_call
from tests.fuzz.mutations import EDGE_FLOATS, EDGE_INTEGERS, any_value, fuzz, mutate_bytes, mutate_text, mutate_value
from tests.fuzz.readings import DATATYPES
from tests.ops.vector_cases import load_cases

OPS = {op.name: op for op in [*builtin_ops(), load_user_op("tensorpier_server.ops.user.exp")]}
PACKING = {"int32": "i", "int64": "q", "float32": "f", "bool": "?", "char": "s"}
SIZES = [0, 1, 2, 3, 4, 5, 8, 2**16, 2**24 + 1, 2**31 - 1, 2**31, 2**40, 2**48]


class Call(NamedTuple):
    op: str
    shapes: list
    datatypes: list
    params: object
    struct: bytes | None = None


def floats(op, *shapes, **params):
    return Call(op, list(shapes), ["FP32"] * len(shapes), params)


WITHOUT_VECTORS = [
    floats("add_rms_norm", [2, 4], [2, 4], [4], epsilon=0.5),
    floats("attention", [4, 2, 8], [2, 2, 8], [2, 2, 8], [2, 5, 8], [2, 5, 8], pos=1),
    floats("cast", [2, 4], to="FP16", round_mode=1, saturation={"float": True}),
    floats("cast", [2, 4], to="FP8E4M3", position=2),
    floats("causal_softmax", [2, 3, 4]),
    floats("conv2d", [1, 2, 5, 5], [3, 2, 3, 3], [3], padding=[1, 1, 1, 1], stride=[2, 2]),
    floats("exp", [2, 3])._replace(struct=bytes(4)),
    floats("fully_connected", [2, 3], [4, 3]),
    floats("gemm", [2, 3], [3, 4], [2, 4], alpha=2.0, beta=0.5),
    floats("matmul", [2, 4], [4, 2], quant="QF322BF16_PRE", scale=0.5, relu_pre=2, alpha=0.5),
    Call("matmul", [[2, 4], [4, 2]], ["INT8", "INT8"], {"quant": "VREQ8", "scale": [0.5, 2.0], "offset": [1, 2]}),
    Call("matmul", [[2, 4], [4, 2]], ["INT8", "INT8"], {"quant": "REQ8", "quant_word": 0x3F800000}),
    floats("max_pool2d", [1, 2, 6, 6], kernel_size=[3, 3], stride=[2, 2], padding=[1, 1, 1, 1]),
    floats("random_sample", [9], random_val=0.5, topp=0.9, topk=3),
    floats("rearrange", [2, 3], shape=[3, 2], src_strides=[1, 3], src_offset=0, dst_strides=[2, 1]),
    floats("relu", [2, 3], negative_slope=0.1),
    floats("relu_grad", [2, 3], [2, 3]),
    floats("rms_norm", [2, 4], [4]),
    Call("rope", [[2, 3, 4], [2], [5, 2], [5, 2]], ["FP32", "INT32", "FP32", "FP32"], {"algo": 1}),
    floats("softmax", [2, 3], axis=0),
    floats("swiglu", [2, 3], [2, 3]),
]


@cache
def valid_calls():
    return WITHOUT_VECTORS + [
        Call(
            case.op,
            [list(array.shape) for array in case.inputs],
            [ElementType.of(array.dtype).name for array in case.inputs],
            case.params,
            case.struct,
        )
        for case in load_cases()
    ]


@cache
def declared(op):
    return {param["name"]: param for param in OPS[op].schema()["params"]}


def on_the_wire(call, params, block=None):
    return call._replace(params=json.dumps(params).encode(), struct=block)


def spoiled_struct(random):
    call = random.choice([call for call in valid_calls() if call.struct is not None])
    offsets = {name: param["offset"] for name, param in declared(call.op).items() if "offset" in param}
    block = call.struct
    # Most of some structs is unused room, so aim at the fields too.
    for _ in range(random.randrange(3) if offsets else 0):
        at = random.choice(list(offsets.values()))
        number = np.array(random.choice([*EDGE_FLOATS[:-5], *EDGE_FLOATS[-3:]]), np.float32).tobytes()
        block = block[:at] + random.choice([number, mutate_bytes(random, block[at : at + 4])[:4]]) + block[at + 4 :]
    if block == call.struct or random.random() < 0.2:
        block = mutate_bytes(random, block)
    return on_the_wire(call, {name: value for name, value in call.params.items() if name not in offsets}, block)


def spoiled_params(random):
    call = random.choice(random.choice([valid_calls(), valid_calls(), WITHOUT_VECTORS]))
    words = [word for name, param in declared(call.op).items() for word in [name, *param.get("choices", ())]]
    params, way = call.params, random.random()
    if way < 0.15:
        text = mutate_text(random, json.dumps(params), words)
        return call._replace(params=text.encode(errors="surrogatepass"), struct=None)
    if way < 0.5 and words:
        name, param = random.choice(list(declared(call.op).items()))
        value = random.choice([mutate_value(random, param.get("default"), words), any_value(random, DATATYPES)])
        return on_the_wire(call, params | {name: value})
    return on_the_wire(call, mutate_value(random, params, words))


def spoiled_inputs(random):
    call = random.choice(random.choice([valid_calls(), valid_calls(), WITHOUT_VECTORS]))
    shapes, datatypes = [list(shape) for shape in call.shapes], list(call.datatypes)
    for _ in range(random.randint(1, 3)):
        place, way = random.randrange(len(shapes)), random.random()
        if way < 0.4:  # sizes that were equal stay equal
            old, new = random.choice(shapes[place] or [0]), random.choice(SIZES)
            shapes = [[new if size == old else size for size in shape] for shape in shapes]
        elif way < 0.7:
            at, new = random.randint(0, len(shapes[place])), random.choice([SIZES, SIZES, EDGE_INTEGERS])
            shapes[place][at : at + random.choice([0, 1, 1, 9])] = random.choices(new, k=random.randrange(2))
        elif way < 0.9:
            datatypes[place] = random.choice(DATATYPES)
        else:
            kept = random.choice([shapes[:-1] or shapes, shapes + shapes[place:]])
            shapes, datatypes = kept, (datatypes * 2)[: len(kept)]
    params = call.params if random.random() < 0.7 else mutate_value(random, call.params)
    return on_the_wire(call._replace(shapes=shapes, datatypes=datatypes), params)


def read_struct(op, block):
    block, named = block.ljust(OPS[op].definition.layout.struct_size, b"\0"), {}
    for name, param in declared(op).items():
        if "offset" in param:
            kind, count = re.fullmatch(r"(\w+)(?:\[(\d+)])?", param["type"]).groups("")
            values = struct.unpack_from(f"<{count}{PACKING[kind]}", block, param["offset"])
            named[name] = values[0].decode("latin-1") if kind == "char" else list(values) if count else values[0]
    return named


def assert_numbers_kept(op, named, parsed):
    """A number that was given for a numeric param arrives as itself, but for rounding to float32."""
    for name, value in named.items():
        held, kind = getattr(parsed, name, None), declared(op).get(name, {}).get("type")
        if type(value) in (int, float) and type(held) in (int, float) and kind in PACKING:
            # The length of a list that is not given whole is worked out.
            assert held == (np.float32(value) if kind == "float32" else value) or value != value, name


def check_call(call):
    op = OPS[call.op]
    asked = op_call(call.op, call.params, call.struct)
    parsed = op.parse_params(asked.params, asked.struct)
    named = asked.params if call.struct is None else read_struct(call.op, call.struct) | asked.params
    assert_numbers_kept(call.op, named, parsed)
    if call.struct is not None:
        try:
            assert repr(op.parse_params(named)) == repr(parsed)
        except OdlaError as refusal:
            raise AssertionError("the same params are refused by name") from refusal
    if op.sub_op is None:
        assert repr(pickle.loads(pickle.dumps(parsed))) == repr(parsed)
    dtypes = None
    with suppress(OdlaError):
        dtypes = op.dtype([ElementType[datatype].dtype for datatype in call.datatypes], parsed)
    shapes = op.reshape(checked_shapes(call.shapes), parsed)
    assert all(type(size) is int and size >= 0 for shape in shapes for size in shape)
    dtypes = dtypes or op.dtype([ElementType[datatype].dtype for datatype in call.datatypes], parsed)
    assert len(shapes) == len([ElementType.of(dtype) for dtype in dtypes])
    assert op.sub_op is not None or len(shapes) == len(set(op.output_names(len(call.shapes), parsed)))


def test_every_op_has_valid_calls_to_start_from():
    for call in valid_calls():
        check_call(on_the_wire(call, call.params))
    assert {call.op for call in valid_calls()} == set(OPS)


def test_param_structs():
    fuzz(spoiled_struct, check_call, inputs=2000)


def test_json_params():
    fuzz(spoiled_params, check_call, inputs=3000)


def test_input_shapes_and_types():
    fuzz(spoiled_inputs, check_call, inputs=3000)
