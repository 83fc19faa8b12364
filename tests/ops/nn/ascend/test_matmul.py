"""`matmul` on every backend. Products are compared with torch in float64, and roundings with exact arithmetic."""

import numpy as np
import pytest
import torch

from tensorpier.protocol.errors import Cause
from tests.ops.calls import refused
from tests.ops.nn.ascend.exact import (
    Exact,
    as_doubles,
    as_type,
    assert_same_bits,
    bits,
    divided,
    dtype,
    edges_and_random,
    every_value,
    from_bits,
    to_precision,
)

INF, NAN = np.inf, np.nan
ONE = np.ones((1, 1), np.float32)
SCALED_MODES = {
    "DEQF16": ("INT8", "FP16"),
    "REQ8": ("INT8", "INT8"),
    "QS322BF16_PRE": ("INT8", "BF16"),
    "QF322B8_PRE": ("FP32", "INT8"),
    "QF322F16_PRE": ("FP32", "FP16"),
    "QF322BF16_PRE": ("FP32", "BF16"),
    "QF322F32_PRE": ("FP32", "FP32"),
    "QF322FP8_PRE": ("FP32", "FP8E4M3"),
}


@pytest.fixture
def matmul(on_device):
    def call(a, b, **params):
        [c] = on_device.run_op("matmul", [a, b], params)
        return c

    return call


def in_float64(a, b):
    return (torch.from_numpy(as_doubles(a)) @ torch.from_numpy(as_doubles(b))).numpy()


def assert_product(c, a, b):
    assert (c.dtype, c.shape) == (np.float32, in_float64(a, b).shape)
    assert (abs(c - in_float64(a, b)) <= 2**-20 * in_float64(abs(a), abs(b))).all()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def column(*values):
    return np.array(values, np.float32)[:, None]


def exact_hf32(x, mode, mantissa_bits):
    rounding = {"nearest_away": "ROUND", "nearest_even": "RINT"}[mode]
    values = as_doubles(x)
    rounded = np.reshape([to_precision(each, mantissa_bits, -126, rounding) for each in values.flat], x.shape)
    rounded = np.where(abs(rounded) >= 2.0**128, np.copysign(INF, rounded), rounded)
    return as_type(np.where(abs(values) < 2.0**-126, 0, rounded), "FP32")


def exact_copy_out(sums, to, scale=1.0, alpha=None, offset=0, saturate=False):
    """Products of 24 and 11 bits are exact in float64, so only `Exact` rounds."""
    truncated = np.vectorize(lambda factor: to_precision(float(np.float32(factor)), 10, -126, "TRUNC"), [float])
    x = as_doubles(Exact(sums).cast("FP32", False))
    below_zero = x * truncated(scale) if alpha is None else np.where(np.equal(alpha, 0), 0, x * truncated(alpha))
    t = Exact(np.where(x >= 0, x * truncated(scale), below_zero)).cast("FP32", False)
    if "INT" not in to:
        return Exact(t).cast(to, saturate)
    whole = np.vectorize(lambda each: divided(*each.as_integer_ratio(), "RINT"))(as_doubles(t))
    return Exact(np.clip(whole, -256, 255) + offset).cast(to, True)


def small_integers(name):
    """Operands whose sums are exact in any order."""
    random = np.random.default_rng(5)
    a, b = random.integers(-128, 128, (24, 9)), random.integers(-128, 128, (9, 16))
    a[:12] //= 32
    return a.astype(dtype(name)), b.astype(dtype(name)), a @ b


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 7), (7, 3)),
        ((2, 5, 7), (7, 3)),
        ((5, 7), (4, 7, 1)),
        ((2, 1, 5, 7), (3, 7, 2)),
        ((1500, 3), (3, 1600)),
        ((4000, 20, 2), (1, 2, 30)),
        ((2, 9000), (9000, 3)),
        ((4, 0), (0, 3)),
        ((0, 4), (4, 3)),
        ((0, 2, 4), (4, 3)),
    ],
)
def test_a_plain_call_is_a_plain_product(on_device, matmul, a, b):
    c = matmul(normal(*a), normal(*b))
    assert_product(c, normal(*a), normal(*b))
    assert on_device.op_shapes("matmul", [a, b]) == [c.shape]


@pytest.mark.parametrize(
    "types", [("FP16",) * 2, ("BF16",) * 2, ("FP8E4M3", "FP8E5M2"), ("FP64", "FP16"), ("INT8", "FP32"), ("INT64",) * 2]
)
def test_other_types_sum_in_fp32(matmul, types):
    a, b = (30 * normal(6, 300)).astype(dtype(types[0])), (30 * normal(300, 5)).astype(dtype(types[1]))
    assert_product(matmul(a, b), as_doubles(a), as_doubles(b))


@pytest.mark.parametrize("name", ["FP8E4M3", "FP8E5M2", "FP16", "BF16"])
def test_short_floats_enter_exactly_whatever_hf32_says(matmul, name):
    a = every_value(name).array[:, None]
    np.testing.assert_array_equal(matmul(a, ONE, hf32="nearest_even"), as_doubles(a))


def test_lists_work(matmul):
    assert matmul([[1, 2]], [[3.0], [4.0]]).tolist() == [[11]]


@pytest.mark.parametrize("types", [(np.int8, np.int8), (np.uint8, np.uint8), (np.uint8, np.int8)])
def test_bytes_sum_exactly_beyond_fp32s_precision(matmul, types):
    random = np.random.default_rng(1)
    extremes = [(-128, -120) if kind is np.int8 else (248, 256) for kind in types]
    a, b = random.integers(*extremes[0], (9, 9001), types[0]), random.integers(*extremes[1], (9001, 8), types[1])
    expected = a.astype(np.int64) @ b.astype(np.int64)
    assert abs(expected).min() > 2**26
    assert_same_bits(matmul(a, b), expected.astype(np.int32))
    assert_same_bits(matmul(a, b, relu_pre="NORMAL"), expected.clip(0).astype(np.int32))
    assert_same_bits(matmul(a, b, quant="QS322BF16_PRE", scale=0.3), exact_copy_out(expected, "BF16", 0.3))


def test_wide_integers_stand_for_bytes_where_the_quant_mode_needs_those(matmul):
    assert matmul([[100, -128]], [[255], [3]], quant="REQ8", scale=2**-8).tolist() == [[98]]
    # The sum passes 2**24 on its way to 1, which FP32 would not keep.
    a, b = np.array([[255] * 601 + [-85] * 1803 + [1]]), np.int32([[255]] * 2404 + [[1]])
    assert_same_bits(matmul(a, b, quant="DEQF16"), np.float16([[1]]))


def test_a_sum_beyond_int32_keeps_its_low_bits(matmul):
    a = np.full((1, 2**17 + 1), -128, np.int8)
    assert matmul(a, a.T) == -(2**31) + 128**2


@pytest.mark.parametrize("mantissa_bits", [10, 11])
@pytest.mark.parametrize("mode", ["nearest_away", "nearest_even"])
def test_hf32_rounds_both_inputs(matmul, mode, mantissa_bits):
    params, edges = {"hf32": mode, "hf32_bits": mantissa_bits}, bits(edges_and_random("FP32", 3000).array)
    half = 1 << (22 - mantissa_bits)
    ties = edges // (2 * half) * (2 * half) + half
    x = from_bits(np.concatenate([edges, ties - 1, ties, ties + 1]), "FP32")[:, None]
    expected = exact_hf32(x, mode, mantissa_bits)
    np.testing.assert_array_equal(matmul(x, ONE, **params), expected)
    np.testing.assert_array_equal(matmul(ONE, x.T, **params), expected.T)
    a, b = normal(8, 40), normal(40, 8)
    rounded = [exact_hf32(each, mode, mantissa_bits) for each in (a, b)]
    assert_product(matmul(a.astype(np.float64), b, **params), *rounded)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["nearest_away", "NEAREST_ZERO", "asc_hf32_round_mode::NEAREST_AWAY", 0, True], 0x3F801000),
        (["nearest_even", "Nearest-Even", 1], 0x3F800000),
        ([None, False, "off", "none"], 0x3F800800),
    ],
)
def test_the_spellings_of_hf32(matmul, spellings, expected):
    for hf32 in spellings:
        assert bits(matmul(from_bits([[0x3F800800]], "FP32"), ONE, hf32=hf32, hf32_bits=11)) == expected


def test_hf32_has_ten_bits_by_default(matmul):
    assert matmul(column(1 + 2**-11), ONE, hf32="nearest_away") == 1 + 2**-10


@pytest.mark.parametrize("prefix", ["", "V"])
@pytest.mark.parametrize("mode", SCALED_MODES)
def test_each_scaled_mode_with_each_relu(matmul, mode, prefix):
    (source, to), random = SCALED_MODES[mode], np.random.default_rng(2)
    a, b, sums = small_integers(source)
    scale = np.append(np.exp(random.uniform(-7, 2, 14)), [0.5, -0.25]) if prefix else 0.0371
    offset = random.integers(-256, 256, 16) if prefix else -7
    relus = {"NONE": None, "NORMAL": 0, "SCALAR": 0.0123, "VECTOR": random.normal(size=16) / 50}
    for relu, alpha in relus.items():
        params = {"quant": prefix + mode, "scale": scale, "offset": offset, "relu_pre": relu}
        params |= {"alpha": alpha} if relu in ("SCALAR", "VECTOR") else {}
        for flag in (False, True):
            expected = exact_copy_out(sums, "UINT8" if to == "INT8" and not flag else to, scale, alpha, offset, flag)
            assert_same_bits(matmul(a, b, signed=flag, saturate=flag, **params), expected, sums)


@pytest.mark.parametrize(("mode", "to"), [("NoQuant", "FP32"), ("F322F16", "FP16"), ("f322bf16", "BF16")])
def test_the_modes_without_a_scale(matmul, mode, to):
    a, b, sums = small_integers("FP16")
    assert_same_bits(matmul(a, b, quant=mode), exact_copy_out(sums, to))
    assert_same_bits(matmul(a, b, quant=mode, relu_pre=1), exact_copy_out(sums, to, alpha=0))
    assert_same_bits(matmul(a, b, quant=mode, relu_pre=2, alpha=0.1), exact_copy_out(sums, to, alpha=0.1))


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"quant": "F322F16"}, [INF, INF, -INF, NAN]),
        ({"quant": "F322F16", "saturation": {"FLOAT": True}}, [65504, 65504, -65504, 0]),
        ({"quant": "QF322FP8_PRE"}, [NAN] * 4),
        ({"quant": "QF322FP8_PRE", "saturation": {"FLOAT": True, "FLOAT8": False}}, [448, 448, -448, NAN]),
        ({"quant": "QF322F32_PRE", "saturate": True}, [1e6, INF, -INF, NAN]),
        ({"quant": "QF322B8_PRE", "offset": -200, "saturate": False}, [55, 55, -128, -128]),
        ({"quant": "QF322B8_PRE", "offset": 9, "relu_pre": "normal", "signed": False}, [255, 255, 9, 9]),
        ({"relu_pre": "normal"}, [1e6, INF, 0, NAN]),
    ],
)
def test_overflow_infinities_and_nan(matmul, params, expected):
    np.testing.assert_array_equal(as_doubles(matmul(column(1e6, INF, -INF, NAN), ONE, **params)).ravel(), expected)


def test_alpha_replaces_the_scale_and_both_are_truncated(matmul):
    params = {"quant": "QF322F32_PRE", "scale": 2 - 2**-20, "relu_pre": "SCALAR", "alpha": 0.1}
    assert bits(matmul(column(1, -1), ONE, **params)).ravel().tolist() == [0x3FFFE000, 0xBDCCC000]


def test_each_column_keeps_its_numbers_across_tiles(matmul):
    scale = np.arange(1, 1501)
    c = matmul(np.ones((1500, 1)), np.ones((1, 1500)), quant="VQF322F16_PRE", scale=scale)
    assert (c == scale).all()
    row = np.arange(70_000, dtype=np.float32)[None]
    assert_same_bits(matmul(ONE, row, quant="QF322F32_PRE", scale=2), 2 * row)


def word(scale, offset=0, signed=True, shift=0):
    shifting = 16 + shift - 1 if shift else 5  # without bit 36, the count means nothing
    return int(bits(np.float32(scale))) | shifting << 32 | offset % 512 << 37 | signed << 46


def test_the_parameter_word(matmul):
    a, b, sums = small_integers("INT8")
    got = matmul(a, b, quant="REQ8", quant_word=word(0.0123, -3) | 1 << 63)
    assert_same_bits(got, exact_copy_out(sums, "INT8", 0.0123, offset=-3))
    scales, offsets, shifts = np.linspace(-0.1, 0.3, 16), range(-256, 256, 34), [0, 1, 4, 16] * 4
    words = [word(scale, offset, False, shift) for scale, offset, shift in zip(scales, offsets, shifts, strict=True)]
    expected = exact_copy_out(sums >> shifts, "UINT8", scales, offset=np.array(offsets))
    assert_same_bits(matmul(a, b, quant="VREQ8", quant_word=words), expected)
    large = np.full((1, 64), 127, np.int8)
    assert matmul(large, large.T, quant="DEQF16", quant_word=word(1, shift=1)) == 32768


@pytest.mark.parametrize(("mode", "axis"), [("DUAL_DST_SPLIT_M", -2), ("split_n", -1), (2, -1)])
def test_a_split_gives_the_halves_of_the_same_product(on_device, matmul, mode, axis):
    for a, b in ((normal(6, 50), normal(50, 64)), (normal(3, 2, 9), normal(9, 32)), (normal(0, 2), normal(2, 0))):
        halves = on_device.run_op("matmul", [a, b], {"dual_dst": mode, "hf32": 1})
        for half, expected in zip(halves, np.split(matmul(a, b, hf32=1), 2, axis), strict=True):
            assert_same_bits(half, expected)


def test_resident_tensors_go_in_and_come_out(on_device, matmul):
    a, b = normal(4, 9), normal(9, 4)
    [halves] = on_device.run_op("cast", [on_device.put(a)], {"to": "FP16", "position": "ODD"}, keep=True)
    [singles] = on_device.run_op("cast", [halves], {"to": "FP32", "position": "ODD"}, keep=True)
    weights = on_device.put(b)
    expected = matmul(Exact(a).cast("FP16", False), exact_hf32(b, "nearest_even", 10))
    assert_same_bits(matmul(singles, weights, hf32="nearest_even"), expected)
    assert_same_bits(weights.numpy(), b)


def test_the_unit_flag_changes_no_value(matmul):
    a, b = normal(4, 9), normal(9, 4)
    for flag in ("DISABLE", "enable_keep", "ENABLE_UPDATE", 0, 2, 3):
        assert_same_bits(matmul(a, b, unit_flag=flag), matmul(a, b))


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"hf32": "nearest"}, "param hf32 must be"),
        ({"hf32_bits": 12}, "from 10 to 11"),
        ({"unit_flag": 1}, "param unit_flag must be"),
        ({"quant": 1}, "must be one of NoQuant, F322F16"),
        ({"quant": "F322F16", "scale": 2}, "F322F16 takes no scale"),
        ({"quant": "QF322B8_PRE", "scale": [1, 2]}, "takes one scale; VQF322B8_PRE takes"),
        ({"quant": "VQF322B8_PRE", "offset": [1, 2]}, "offset has 2 entries, but b has 3 columns"),
        ({"quant": "QF322B8_PRE", "offset": 256}, "from -256 to 255"),
        *(({"quant": "QF322B8_PRE", "scale": bad}, "a normal float32") for bad in (INF, NAN, 1e-40, 1e-60, 1e39, "x")),
        ({"quant": "QF322B8_PRE", "quant_word": word(INF)}, "the scale in param quant_word"),
        ({"quant": "QF322B8_PRE", "quant_word": word(1), "signed": True}, "cannot be combined with scale"),
        ({"quant": "VQF322B8_PRE", "quant_word": [word(1), word(1), word(1, signed=False)]}, "bit 46"),
        ({"relu_pre": "SCALAR"}, "alpha is needed"),
        ({"alpha": 0.1}, "only for those"),
        ({"relu_pre": "SCALAR", "alpha": [1, 2, 3]}, "SCALAR takes one alpha"),
        ({"relu_pre": "VECTOR", "alpha": []}, "alpha has 0 entries"),
        ({"relu_pre": "VECTOR", "alpha": [1, NAN, 3]}, "a normal float32"),
        ({"dual_dst": 1, "relu_pre": "NORMAL"}, "dual_dst cannot be combined"),
        ({"dual_dst": 1, "quant": "F322F16"}, "dual_dst cannot be combined"),
    ],
)
def test_bad_params(matmul, params, text):
    with refused(Cause.BAD_REQUEST, text):
        matmul(normal(2, 2), normal(2, 3), **params)


@pytest.mark.parametrize("mode", ["REQ4", "VREQ4", "QF322S4_PRE", "VQF322S4_PRE", "QF322HIF8_PRE", "VQF322HIF8_PRE"])
def test_modes_without_a_formula_are_not_offered(matmul, mode):
    with refused(Cause.NOT_OFFERED, f"{mode} is not offered"):
        matmul(ONE, ONE, quant=mode)


@pytest.mark.parametrize(
    ("a", "b", "params", "cause", "text"),
    [
        (normal(2, 3), normal(2, 3), {}, Cause.BAD_SHAPE, "but [2, 3] and [2, 3] came"),
        (normal(3), normal(3, 2), {}, Cause.BAD_SHAPE, "must be [..., M, K]"),
        (normal(2, 1, 1), normal(3, 1, 1), {}, Cause.BAD_SHAPE, "do not broadcast"),
        (normal(2**16, 0), normal(0, 2**16), {}, Cause.BAD_SHAPE, "the limit is 2147483647 elements"),
        (normal(2**15, 0), normal(0, 2**15), {}, Cause.TOO_LARGE, "4294967296"),
        (normal(3, 1), normal(1, 32), {"dual_dst": "SPLIT_M"}, Cause.BAD_SHAPE, "an even number of rows"),
        (normal(2, 1), normal(1, 48), {"dual_dst": "SPLIT_N"}, Cause.BAD_SHAPE, "a multiple of 32 columns"),
        (ONE, ONE, {"quant": "REQ8"}, Cause.BAD_DTYPE, "REQ8 needs inputs that hold 8-bit integers"),
        ([[1]], [[256]], {"quant": "REQ8"}, Cause.BAD_REQUEST, "input b holds one that is not from -128 to 255"),
        ([[-129]], [[1]], {"quant": "DEQF16"}, Cause.BAD_REQUEST, "input a holds one that is not from -128 to 255"),
        (np.int8([[1]]), np.int8([[1]]), {"quant": "F322F16"}, Cause.BAD_DTYPE, "needs inputs that hold floats"),
        (np.int8([[1]]), np.int8([[1]]), {"relu_pre": 2, "alpha": 1}, Cause.BAD_DTYPE, "needs a quant mode"),
        (ONE, np.array([[True]]), {}, Cause.BAD_DTYPE, "input b must hold floats or integers"),
        (ONE, np.array([[1e300]]), {}, Cause.BAD_REQUEST, "input b holds a number beyond the range of FP32"),
    ],
)
def test_bad_inputs(matmul, a, b, params, cause, text):
    with refused(cause, text):
        matmul(a, b, **params)
