"""`cast` on every backend, bit for bit against exact arithmetic."""

import ml_dtypes
import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.calls import refused
from tests.ops.nn.ascend.exact import (
    TYPES,
    Exact,
    as_doubles,
    assert_same_bits,
    bits,
    dtype,
    edges_and_random,
    every_value,
    from_bits,
)

INF, NAN = np.inf, np.nan


@pytest.fixture
def cast(on_device):
    def call(x, to, **params):
        [y] = on_device.run_op("cast", [x], {"to": to, **params})
        return y

    return call


def singles(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("source", TYPES)
def test_every_pair_of_types_rounds_once_to_nearest_even(cast, source):
    exact = every_value(source) if dtype(source).itemsize <= 2 else edges_and_random(source, 3000)
    for to in TYPES:
        for saturate in (False, True):
            assert_same_bits(cast(exact.array, to, saturate=saturate), exact.cast(to, saturate), exact.array)


@pytest.mark.parametrize("mode", ["FLOOR", "CEIL", "ROUND", "TRUNC", "ODD"])
def test_the_other_round_modes(cast, mode):
    for source in ("FP8E5M2", "FP16", "BF16", "FP32", "FP64", "INT32", "INT64", "UINT64"):
        exact = edges_and_random(source, 200)
        for to in ("FP16", "BF16", "FP32", "FP64", "UINT8", "INT32", "INT64"):
            for saturate in (False, True):
                got = cast(exact.array, to, saturate=saturate, round_mode=mode)
                assert_same_bits(got, exact.cast(to, saturate, mode), exact.array)


@pytest.mark.parametrize(
    ("given", "to", "params", "expected"),
    [
        (singles(65519, 65520, -INF, NAN), "FP16", {}, [65504, INF, -INF, NAN]),
        (singles(65519, 65520, -INF, NAN), "FP16", {"saturate": True}, [65504, 65504, -65504, 0]),
        (singles(464, 465, INF, NAN), "FP8E4M3", {"saturate": False}, [448, NAN, NAN, NAN]),
        (singles(464, 465, -INF, NAN), "FP8E4M3", {"saturate": True}, [448, 448, -448, 0]),
        (singles(1e6, NAN), "FP8E5M2", {"saturate": True, "saturation": {"FLOAT8": False}}, [57344, NAN]),
        (singles(1e6, NAN), "FP16", {"saturate": True, "saturation": {"FLOAT8": False}}, [65504, 0]),
        (singles(1e6, NAN), "FP8E5M2", {"saturation": {"FLOAT8": True}}, [INF, NAN]),
        (singles(257, -1, NAN, INF, -INF), "UINT8", {}, [255, 0, 0, 255, 0]),
        (singles(257, -1, NAN, INF, -INF), "UINT8", {"saturate": False}, [1, 255, 0, 255, 0]),
        (singles(0.5, 1.5, 2.5, -2.7), "INT32", {}, [0, 2, 2, -3]),
        (np.int32([70000, -70000]), "FP16", {"saturate": False}, [65504, -65504]),
        (np.int8([-1, 5]), "UINT16", {"saturate": False}, [0, 5]),
        (np.int8([-1, 5]), "UINT8", {"saturate": False}, [255, 5]),
        (np.float16([INF, NAN]), "FP32", {"saturate": True}, [INF, NAN]),
        # Through FP32, each of these would first become a tie, and then round down.
        (np.array([1 + 2**-11 + 2**-40]), "FP16", {}, [1 + 2**-10]),
        (np.array([1 + 2**-8 + 2**-40]), "BF16", {}, [1 + 2**-7]),
        (np.array([2**40 + 2**32 + 1]), "BF16", {}, [2**40 + 2**33]),
    ],
)
def test_known_values(cast, given, to, params, expected):
    np.testing.assert_array_equal(as_doubles(cast(given, to, **params)), expected)


@pytest.mark.parametrize(
    ("params", "floats_clamp", "integers_clamp"),
    [
        ({}, False, True),
        ({"saturation": {"FLOAT": True}}, True, True),
        ({"saturation_mode": "float"}, True, True),
        ({"saturation_modes": [48, "ASC_SATURATION_INT"], "saturation.cast": False}, True, False),
        ({"saturation_mode": ["FLOAT", "CAST"], "saturate": False}, False, False),
        ({"saturation.cast": False, "saturation.int": True}, False, False),
        ({"saturation": {"FLOAT": True, "CAST": True}, "saturate": False}, False, False),
        ({"saturation": {"CAST": False}, "saturate": True, "override_strategy": "USE_API"}, True, True),
        ({"saturation": {"CAST": False}, "saturate": True, "override_strategy": "use_global"}, False, False),
        ({"saturation": {"FLOAT": True}, "saturate": False, "strategy": 1}, True, True),
    ],
)
def test_the_strategy_says_which_flags_decide(cast, params, floats_clamp, integers_clamp):
    assert cast(singles(1e6), "FP16", **params) == (65504 if floats_clamp else INF)
    assert cast(np.int32([257]), "UINT8", **params) == (255 if integers_clamp else 1)


@pytest.mark.parametrize("to", ["FP8E4M3", "FP8E5M2"])
def test_float8_off_changes_only_nan(cast, to):
    exact = edges_and_random("FP32", 200)
    got = cast(exact.array, to, saturation={"FLOAT": True, "FLOAT8": False})
    assert_same_bits(got, exact.cast(to, True, keep_nan=True), exact.array)


@pytest.mark.parametrize(
    ("wide", "narrow", "positions"),
    [
        ("FP32", "FP16", ["EVEN", "ODD"]),
        ("FP16", "UINT8", [0, 1]),
        ("INT64", "FP32", ["even", "asc_position_mode::ODD"]),
        ("FP32", "FP8E4M3", [f"DISPERSE_{which}_QUARTER" for which in ("FIRST", "SECOND", "THIRD", "FOURTH")]),
        ("UINT32", "INT8", [0, 1, 2, 3]),
    ],
)
def test_a_position_picks_an_interleaved_lane(on_device, cast, wide, narrow, positions):
    ratio, numbers = len(positions), np.arange(1, 25).reshape(2, 12)
    for lane, position in enumerate(positions):
        x = numbers.astype(dtype(wide))
        narrowed = np.zeros((2, 12 * ratio), dtype(narrow))
        narrowed[:, lane::ratio] = Exact(x).cast(narrow, True)
        assert_same_bits(cast(x, narrow, position=position), narrowed)
        x = numbers.astype(dtype(narrow))
        widened = cast(x, wide, position=position)
        assert_same_bits(widened, Exact(x[:, lane::ratio]).cast(wide, True))
        for source, to, shape in ((wide, narrow, narrowed.shape), (narrow, wide, widened.shape)):
            assert on_device.op_shapes("cast", [(2, 12)], {"to": to, "position": position, "source": source}) == [shape]


def test_float64_has_the_lanes_of_fp32(on_device, cast):
    assert cast(np.array([1.0, 2.0]), "FP16", lane="ODD").tolist() == [0, 1, 0, 2]
    assert on_device.op_shapes("cast", [(2,)], {"to": "FP16", "position": "ODD"}) == [(4,)]
    assert on_device.op_shapes("cast", [(4,)], {"to": "FP32", "position": "ODD"}) == [(2,)]


def test_a_tensor_of_many_pieces(cast):
    x = np.tile(np.arange(-125, 126, dtype=np.float32), 1500)
    assert np.array_equal(cast(x, "INT16", position="ODD").reshape(-1, 2), np.stack([0 * x, x], axis=1))


@pytest.mark.parametrize(
    ("source", "to"), [("FP16", "BF16"), ("BF16", "FP32"), ("FP8E4M3", "INT64"), ("UINT16", "FP16")]
)
def test_a_tensor_large_enough_for_a_table(cast, source, to):
    exact = every_value(source)
    got = cast(np.tile(exact.array, 3), to, saturate=True)
    assert_same_bits(got, np.tile(exact.cast(to, True), 3))


def test_scalars_and_empty_tensors_keep_their_shapes(cast):
    assert_same_bits(cast(np.float32(2.5), "UINT16"), np.array(2, np.uint16))
    assert_same_bits(cast(np.zeros((0, 3)), "BF16"), np.zeros((0, 3), ml_dtypes.bfloat16))
    assert cast(np.zeros((2, 0), np.int8), "FP32", position=3).shape == (2, 0)


def test_a_nan_keeps_its_sign_and_loses_its_payload(cast):
    assert bits(cast(from_bits([0x7F800001, 0xFFFFFFFF], "FP32"), "FP16")).tolist() == [0x7E00, 0xFE00]


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("FP16", ["fp16", "float16", "half", "F16", "ODLA_FLOAT16", "INFINI_DTYPE_F16", np.float16, "torch.float16"]),
        ("BF16", ["bfloat16", "bfloat16_t", ml_dtypes.bfloat16]),
        ("FP8E4M3", ["float8_e4m3fn", "e4m3", "fp8_e4m3fn_t", "F8", "FP8"]),
        ("FP8E5M2", ["float8_e5m2", "e5m2"]),
        ("UINT8", ["uint8", "u8", np.dtype(np.uint8)]),
    ],
)
def test_a_type_has_many_names(on_device, name, spellings):
    for to in spellings:
        assert on_device.op_dtypes("cast", [np.float32], {"to": to}) == [dtype(name)]


@pytest.mark.parametrize(
    ("x", "params", "cause", "text"),
    [
        (singles(1), {}, Cause.BAD_REQUEST, "required params are missing: to"),
        (singles(1), {"to": 16}, Cause.BAD_REQUEST, "param to must be the name of a type"),
        (singles(1), {"to": "FP12"}, Cause.BAD_DTYPE, "unknown datatype 'FP12'"),
        (singles(1), {"to": "bool"}, Cause.BAD_DTYPE, "BOOL cannot be cast"),
        (np.array(["a"]), {"to": "FP16"}, Cause.BAD_DTYPE, "input x must hold floats or integers"),
        (singles(1), {"to": "FP16", "source": "BF16"}, Cause.BAD_DTYPE, "input x holds FP32"),
        (singles(1), {"to": "FP16", "strategy": "USE_API"}, Cause.BAD_REQUEST, "param saturate is needed"),
        (singles(1), {"to": "FP8E5M2", "round_mode": "CAST_TRUNC"}, Cause.BAD_REQUEST, "only to nearest-even"),
        (singles(1), {"to": "FP16", "saturation_mode": [48, 49]}, Cause.BAD_REQUEST, "48 (float) or 50"),
        (singles(1), {"to": "FP16", "saturation_mode": [48] * 65}, Cause.BAD_REQUEST, "param saturation_mode must be"),
        (singles(1), {"to": "FP16", "position": 4}, Cause.BAD_REQUEST, "a lane from 0 to 3"),
        (singles(1), {"to": "FP16", "position": 2}, Cause.BAD_REQUEST, "does not fit a cast from FP32 to FP16"),
        (singles(1), {"to": "INT8", "position": "ODD"}, Cause.BAD_REQUEST, "does not fit"),
        (singles(1), {"to": "INT32", "position": "EVEN"}, Cause.BAD_REQUEST, "does not fit"),
        (np.float16([1, 2, 3]), {"to": "FP32", "position": 0}, Cause.BAD_SHAPE, "a multiple of 2"),
        (np.float32(1), {"to": "FP16", "position": 0}, Cause.BAD_SHAPE, "must have a last axis"),
    ],
)
def test_refusals(on_device, x, params, cause, text):
    with refused(cause, text):
        on_device.run_op("cast", [x], params)
