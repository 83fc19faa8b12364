import itertools

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.calls import check, refused, reshape, run, zeros

GATHER, PADDLE = "deform_gather", "paddle_deform_conv"


def literal_samples(planes, y, x, caffe2):
    height, width = planes.shape[1:]
    kept = (y >= 0) & (y < height) & (x >= 0) & (x < width) if caffe2 else True
    if caffe2:
        y, x = y.clip(0, height - 1), x.clip(0, width - 1)
    total = 0
    for row, column in itertools.product((np.floor(y), np.floor(y) + 1), (np.floor(x), np.floor(x) + 1)):
        inside = kept & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixels = planes[:, row.clip(0, height - 1).astype(int), column.clip(0, width - 1).astype(int)]
        with np.errstate(invalid="ignore"):
            total = total + np.where(inside, pixels, 0) * (1 - abs(y - row)) * (1 - abs(x - column))
    return total


def literal_columns(data, offset, mask, p):
    groups, taps, cells = p["deform_groups"], p["kh"] * p["kw"], offset.shape[2:]
    columns = np.empty((len(data), groups, data.shape[1] // groups, taps, *cells))
    r, q = np.indices(cells)
    for n, g, i, j in np.ndindex(len(data), groups, p["kh"], p["kw"]):
        tap = g * taps + i * p["kw"] + j
        y = np.float32(r * p["stride_h"] - p["pad_t"] + i * p["dilation_h"]) + offset[n, 2 * tap]
        x = np.float32(q * p["stride_w"] - p["pad_l"] + j * p["dilation_w"]) + offset[n, 2 * tap + 1]
        samples = literal_samples(np.split(data[n], groups)[g], y.astype(float), x.astype(float), p["mode"] == 1)
        columns[n, g, :, tap % taps] = samples * (1 if mask is None else mask[n, tap])
    return columns.reshape(len(data), -1, *cells)


def drawn_call(seed, even_pads=False):
    """Offsets in halves land exactly on pixels and borders."""
    rng = np.random.default_rng(seed)
    p = {
        name: int(rng.integers(1, 4))
        for name in ("deform_groups", "kh", "kw", "stride_h", "stride_w", "dilation_h", "dilation_w")
    }
    p |= {name: int(rng.integers(3)) for name in ("pad_t", "pad_b", "pad_l", "pad_r", "mode")}
    if even_pads:
        p |= {"pad_b": p["pad_t"], "pad_r": p["pad_l"], "mode": 2}
    lengths, cells = [], []
    for axis, pads in ("h", p["pad_t"] + p["pad_b"]), ("w", p["pad_l"] + p["pad_r"]):
        span = p[f"dilation_{axis}"] * (p[f"k{axis}"] - 1) + 1
        lengths.append(max(span - pads, 1) + int(rng.integers(6)) + (70 if seed < 3 else 0))
        cells.append((lengths[-1] + pads - span) // p[f"stride_{axis}"] + 1)
    images, taps = rng.integers(1, 3), p["deform_groups"] * p["kh"] * p["kw"]
    data = rng.standard_normal((images, p["deform_groups"] * rng.choice([1, 3, 7]), *lengths), np.float32)
    if seed % 5 == 0:
        data[..., 0, -1] = np.nan
    offset = 2 * rng.standard_normal((images, 2 * taps, *cells), np.float32)
    mask = rng.standard_normal((images, taps, *cells), np.float32)
    return data, np.round(offset * 2) / 2 if seed % 2 else offset, mask, p


def test_deform_gather_matches_the_formulas():
    for seed in range(150):
        data, offset, mask, p = drawn_call(seed)
        modulated = seed % 3 == 0
        inputs = [data, offset, mask] if seed % 3 < 2 else [data, offset]
        due = literal_columns(data, offset, mask if modulated else None, p)
        np.testing.assert_allclose(run(GATHER, inputs, modulated=modulated, **p)[0], due, atol=3e-6)


def test_paddle_deform_conv_matches_the_formulas_and_applies_any_mask_that_comes():
    for seed in range(60):
        data, offset, mask, p = drawn_call(seed, even_pads=True)
        params = {name: p[name] for name in ("kh", "kw", "deform_groups")}
        params |= {name: [p[f"{name}_h"], p[f"{name}_w"]] for name in ("stride", "dilation")}
        params |= {"pad": [p["pad_t"], p["pad_l"]], "groups": data.shape[1], "im2col_step": 1 + seed % 4}
        inputs = [data, offset, mask] if seed % 3 < 2 else [data, offset]
        due = literal_columns(data, offset, mask if len(inputs) == 3 else None, p)
        np.testing.assert_allclose(run(PADDLE, inputs, modulated=seed % 3 == 0, **params)[0], due, atol=3e-6)


@pytest.mark.parametrize("mode", ["mxnet", "caffe2"])
def test_an_offset_that_is_not_finite_samples_zero(mode):
    offset = np.float32([[np.nan, np.inf, -np.inf, 3e38], [0, 0, 0, 0]]).reshape(1, 2, 1, 4)
    for either in offset, offset[:, ::-1]:
        assert not run(GATHER, [np.ones((1, 1, 1, 4)), either], kh=1, kw=1, mode=mode)[0].any()


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "f8"])
def test_masks_of_any_type_give_fp32(dtype):
    inputs = [np.full((1, 1, 1, 2), 7), zeros(1, 2, 1, 2), np.array([[[[0, 1]]]], dtype)]
    (columns,) = run(PADDLE, inputs, kh=1, kw=1)
    assert (columns.dtype, columns.ravel().tolist()) == (np.float32, [0, 7])


def test_an_image_of_only_padding_gives_zeros():
    (columns,) = run(GATHER, [zeros(1, 1, 0, 2), zeros(1, 2, 1, 2)], kh=1, kw=1, pad_t=1)
    assert columns.tolist() == [[[[0, 0]]]]


def test_reshape():
    assert reshape(GATHER, [(2, 4, 9, 9), (2, 12, 5, 7), (1,)], kh=2, kw=3, pad_t=1, stride_h=2) == [(2, 24, 5, 7)]
    params = {"kh": 3, "kw": 3, "pad": 1, "dilation": [1, 2], "groups": 2, "im2col_step": 4}
    assert reshape(PADDLE, [(2, 4, 9, 9), (2, 18, 9, 7), (2, 9, 9, 7)], **params) == [(2, 36, 9, 7)]


FITTING = [zeros(1, 4, 3, 3), zeros(1, 8, 2, 2), zeros(1, 4, 2, 2)]


@pytest.mark.parametrize(
    ("name", "inputs", "params", "cause", "text"),
    [
        (GATHER, FITTING, {"mode": 3}, Cause.BAD_REQUEST, "param mode"),
        (GATHER, FITTING, {"kh": 0}, Cause.BAD_REQUEST, "param kh"),
        (GATHER, FITTING, {"stride_w": 0}, Cause.BAD_REQUEST, "param stride_w"),
        (GATHER, FITTING, {"dilation_h": 0}, Cause.BAD_REQUEST, "param dilation_h"),
        (GATHER, FITTING, {"pad_r": -1}, Cause.BAD_REQUEST, "param pad_r"),
        (GATHER, FITTING, {"deform_groups": 0}, Cause.BAD_REQUEST, "param deform_groups"),
        (GATHER, FITTING, {"deform_groups": 3}, Cause.BAD_SHAPE, "deform_groups must divide the 4 channels"),
        (GATHER, FITTING, {"dilation_w": 3}, Cause.BAD_SHAPE, "padded width of input data must be at least 4"),
        (GATHER, FITTING, {"pad_b": 1}, Cause.BAD_SHAPE, "input offset must have shape [1, 8, 3, 2]"),
        (GATHER, FITTING[:2], {"modulated": True}, Cause.BAD_REQUEST, "input mask is required"),
        (GATHER, [zeros(4, 3, 3), FITTING[1]], {}, Cause.BAD_SHAPE, "input data"),
        (PADDLE, FITTING[:2], {}, Cause.BAD_REQUEST, "input mask is required"),
        (PADDLE, [*FITTING[:2], zeros(1)], {"modulated": False}, Cause.BAD_SHAPE, "input mask must have shape"),
        (PADDLE, FITTING, {"groups": 3}, Cause.BAD_SHAPE, "param groups must divide"),
        (PADDLE, FITTING, {"groups": 0}, Cause.BAD_REQUEST, "param groups"),
        (PADDLE, FITTING, {"im2col_step": 0}, Cause.BAD_REQUEST, "param im2col_step"),
        (PADDLE, FITTING, {"pad": [0, -1]}, Cause.BAD_REQUEST, "param pad must be at least 0"),
        (PADDLE, FITTING, {"stride": [1]}, Cause.BAD_REQUEST, "param stride must be at least 1"),
        (PADDLE, FITTING, {"dilation": 0}, Cause.BAD_REQUEST, "param dilation must be at least 1"),
    ],
)
def test_refusals(name, inputs, params, cause, text):
    with refused(cause, text):
        check(name, inputs, **{"kh": 2, "kw": 2} | params)
