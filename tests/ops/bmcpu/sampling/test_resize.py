import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorpier.protocol.errors import Cause
from tests.ops.calls import check, loaded, memory_under, process, refused, reshape, run, zeros

NAME = "resize_interpolation"
HALF = np.float32(0.5)
SETTINGS = [each for each in itertools.product(range(4), (0, 1), (0, 1)) if each[0] > 1 or each[1:] != (1, 1)]


def literal_axis(x, axis, out, method, aligned, half_pixel):
    length, i = x.shape[axis], np.arange(out, dtype=np.float32)
    if aligned and method != 3 and out > 1:
        ratio = np.float32(length - 1) / np.float32(out - 1)
    else:
        ratio = np.float32(length) / np.float32(out)
    if method in (1, 3):
        position = ((i + HALF) if method == 1 and half_pixel else i) * ratio
        pixel = np.floor(position.astype(float) + (0.5 if method == 1 and aligned else 0))
        return x.take(np.minimum(pixel.astype(int), length - 1), axis)
    centred = half_pixel if method == 0 else not aligned and out > 1
    position = ((i + HALF) * ratio - HALF if centred else i * ratio).clip(0, length - 1)
    low = position.astype(int)
    weight = (position - low).reshape([-1] + [1] * (3 - axis))
    return x.take(low, axis) * (1 - weight) + x.take(np.minimum(low + 1, length - 1), axis) * weight


def in_layout(x, channels_last):
    return x.transpose(0, 2, 3, 1) if channels_last else x


@pytest.mark.parametrize(("method", "aligned", "half_pixel"), SETTINGS)
def test_every_method_and_layout_matches_the_formulas(method, aligned, half_pixel):
    flags = {"intepolation_method": method, "align_corners": aligned, "half_pixel_centers": half_pixel}
    for seed in range(40):
        rng = np.random.default_rng([seed, method, aligned, half_pixel])
        height, width, oh, ow = rng.choice([1, 2, 3, 5, 9, 14, 46, 82], 4).tolist() if seed > 3 else (37, 50, 211, 130)
        x = rng.standard_normal((rng.integers(1, 4), rng.choice([1, 3, 19]), height, width), np.float32)
        ifmt, ofmt = seed % 2, seed // 2 % 2
        size, named = ([[oh, ow]], {"oh": -1}) if rng.random() < 0.5 else ([], {"oh": oh, "ow": ow})
        (y,) = run(NAME, [in_layout(x, ifmt), *size], ifmt=ifmt, ofmt=ofmt, **flags, **named)
        due = literal_axis(literal_axis(x, 2, oh, method, aligned, half_pixel), 3, ow, method, aligned, half_pixel)
        assert np.abs(y - in_layout(due, ofmt)).max() <= (0 if method % 2 else 2e-6)
        assert y.shape == in_layout(due, ofmt).shape


@pytest.mark.parametrize(("mode", "aligned"), [("bilinear", False), ("bilinear", True), ("nearest", None)])
@pytest.mark.parametrize("size", [(5, 40), (31, 7)])
def test_the_torch_methods_match_torch(mode, aligned, size):
    x = np.random.default_rng(0).standard_normal((2, 3, 13, 17), np.float32)
    (y,) = run(NAME, [x, size], interpolation_method=f"torch_{mode}", align_corners=bool(aligned))
    due = functional.interpolate(torch.tensor(x), size, mode=mode, align_corners=aligned)
    np.testing.assert_allclose(y, due, atol=1e-5)


@pytest.mark.parametrize("method", range(4))
@pytest.mark.parametrize(("ifmt", "ofmt"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_an_unchanged_size_copies_even_infinities(method, ifmt, ofmt):
    x = np.random.default_rng(0).choice(np.float32([1, -0.0, np.inf, np.nan]), (2, 3, 4, 5))
    (y,) = run(NAME, [in_layout(x, ifmt)], intepolation_method=method, ifmt=ifmt, ofmt=ofmt, oh=4, ow=5)
    assert y.tobytes() == in_layout(x, ofmt).tobytes()


def test_uint8_images_give_fp32():
    (y,) = run(NAME, [np.uint8([0, 255]).reshape(1, 1, 2, 1)], ifmt="nhwc", ofmt="nhwc", oh=1, ow=3, align_corners=True)
    assert (y.dtype, y.ravel().tolist()) == (np.float32, [0, 127.5, 255])


def test_no_channels_give_an_empty_output():
    assert run(NAME, [zeros(2**40, 0, 2, 2)], oh=3, ow=4, ofmt=1)[0].shape == (2**40, 3, 4, 0)


@pytest.mark.parametrize(("lengths", "size"), [((1, 100_000), (100_000, 1)), ((100_000, 1), (1, 100_000))])
def test_nothing_large_lies_between_the_two_axes(lengths, size):
    loaded(NAME)
    with memory_under(6):
        (y,) = process(NAME, [np.ones((1, 1, *lengths), np.float32), size])
    assert (y == 1).all()


def test_reshape_answers_from_the_params():
    assert reshape(NAME, [(2, 3, 4, 5), (2,)], oh=6, ow=7, ofmt=1) == [(2, 6, 7, 3)]
    assert reshape(NAME, [(2, 3, 4, 5)], oh=6, ow=7, ifmt=1) == [(2, 5, 6, 7)]
    with refused(Cause.BAD_REQUEST, "params oh and ow must give output lengths of at least 1"):
        reshape(NAME, [(2, 3, 4, 5), (2,)], oh=6)


@pytest.mark.parametrize(
    ("inputs", "params", "cause", "text"),
    [
        ([zeros(1, 1, 2, 2)], {}, Cause.BAD_REQUEST, "params oh and ow"),
        ([zeros(1, 2, 2), [1, 1]], {"ifmt": 1}, Cause.BAD_SHAPE, "[N, H, W, C]"),
        ([zeros(1, 0, 2, 2), [1, 1]], {"ifmt": 1}, Cause.BAD_SHAPE, "no empty spatial axis"),
        ([zeros(1, 1, 2, 2), [1, 1, 1, 1]], {}, Cause.BAD_SHAPE, "input size must hold 2 entries"),
        ([zeros(1, 1, 2, 2), [0, 1]], {}, Cause.BAD_REQUEST, "input size must be from 1"),
        ([], {"align_corners": 1, "half_pixel_centers": 1}, Cause.BAD_REQUEST, "cannot both be on"),
        ([], {"align_corners": 2, "half_pixel_centers": 1, "intepolation_method": 1}, Cause.BAD_REQUEST, "both"),
        ([], {"intepolation_method": 4}, Cause.BAD_REQUEST, "param intepolation_method"),
        ([], {"ofmt": 2}, Cause.BAD_REQUEST, "param ofmt"),
    ],
)
def test_refusals(inputs, params, cause, text):
    with refused(cause, text):
        check(NAME, inputs, **params)
