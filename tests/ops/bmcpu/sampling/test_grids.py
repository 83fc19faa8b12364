import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.run_context import RunContext
from tests.ops.calls import check, loaded, memory_under, process, refused, reshape, run, zeros

GENERATOR, SAMPLER, FUSED = "affine_grid_generator", "grid_sampler", "affine_grid_sampler"
SETTINGS = [
    {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    for mode, padding, aligned in itertools.product(
        ("bilinear", "nearest"), ("zeros", "border", "reflection"), (False, True)
    )
]


def named(settings):
    return "-".join(map(str, settings.values()))


def drawn_images_and_grid(rng, rank, cells):
    x = rng.standard_normal((rng.integers(1, 4), rng.choice([1, 2, 3, 7]), *rng.choice([1, 2, 3, 8, 21], rank)))
    grid = rng.uniform(-1, 1, (len(x), *cells, rank)) * rng.choice([1, 1.3, 6])
    return x.astype(np.float32), grid.astype(np.float32)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("settings", SETTINGS, ids=named)
def test_samples_match_torch(rank, settings):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        x, grid = drawn_images_and_grid(rng, rank, rng.integers(1, 9, rank) if seed else (1, 97, 113)[-rank:])
        if seed % 3 == 1:
            x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
        due = functional.grid_sample(torch.tensor(x), torch.tensor(grid), **settings)
        np.testing.assert_allclose(run(SAMPLER, [x, grid], **settings)[0], due, atol=5e-5)


def test_nearest_rounds_halves_away_from_zero():
    x = np.float32([1, 2, 3, 4, 5]).reshape(1, 1, 1, 5)
    pixels = np.float32([-0.5, -0.25, 0.5, 1.5, 2.5, 4.25, 4.5])
    grid = np.stack([pixels / 2 - 1, 0 * pixels], axis=-1)[None, None]
    (y,) = run(SAMPLER, [x, grid], mode="nearest", align_corners=True)
    assert y.ravel().tolist() == [0, 1, 2, 3, 4, 5, 0]


@pytest.mark.parametrize("border", [np.nan, np.inf])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_tap_outside_adds_nothing_whatever_the_border_holds(border, mode):
    x = np.float32([[border, border, 8]]).reshape(1, 1, 1, 3)
    grid = np.float32([[-3, 0], [1.25, 0], [2, 0]])[None, None]
    (y,) = run(SAMPLER, [x, grid], mode=mode, align_corners=True)
    assert y.ravel().tolist() == [0, 6 if mode == "bilinear" else 8, 0]


def test_the_thread_count_changes_no_bit():
    x, grid = drawn_images_and_grid(np.random.default_rng(1), 2, (301, 203))
    alone, shared = (process(SAMPLER, [x, grid], RunContext(threads=threads))[0] for threads in (1, 3))
    assert alone.tobytes() == shared.tobytes()


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("size", [(1, 1, 1), (2, 1, 9), (3, 8, 1), (2, 37, 41), (5, 333, 401)], ids=str)
def test_grids_match_torch(aligned, size):
    images, h, w = size
    theta = np.random.default_rng(h).standard_normal((images, 2, 3))
    due = functional.affine_grid(torch.tensor(theta), [images, 1, h, w], align_corners=aligned)
    (grid,) = run(GENERATOR, [theta, [images, -7, h, w]], align_corners=aligned, n=9, h=2)
    np.testing.assert_allclose(grid, due, atol=1e-6)
    np.testing.assert_array_equal(run(GENERATOR, [theta], align_corners=aligned, h=h, w=w)[0], grid)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("settings", SETTINGS, ids=named)
def test_the_fused_op_equals_its_two_halves(aligned, settings):
    for seed, (h, w) in enumerate([(1, 1), (1, 7), (6, 1), (9, 12), (101, 157)]):
        rng = np.random.default_rng(seed)
        x, _ = drawn_images_and_grid(rng, 2, (1, 1))
        theta = rng.standard_normal((len(x), 2, 3))
        (grid,) = run(GENERATOR, [theta], align_corners=aligned, h=h, w=w)
        (y,) = run(FUSED, [theta, [-1, 0, h, w], x], generator={"align_corners": aligned}, sampler=settings)
        np.testing.assert_array_equal(y, run(SAMPLER, [x, grid], **settings)[0])


def test_the_fused_op_never_stores_the_grid():
    loaded(FUSED)
    with memory_under(64 + 50):
        (y,) = process(FUSED, [np.eye(2, 3)[None], [1, 1, 4096, 4096], np.ones((1, 1, 9, 9), np.uint8)])
    assert (y.dtype, y[0, 0, 2048, 2048]) == (np.float32, 1)


@pytest.mark.parametrize(
    ("name", "inputs", "due"),
    [
        (SAMPLER, [zeros(2, 3, 4, 4), zeros(2, 0, 2**40, 2)], (2, 3, 0, 2**40)),
        (SAMPLER, [zeros(2, 0, 4, 4), zeros(2, 3, 3, 2)], (2, 0, 3, 3)),
        (GENERATOR, [zeros(0, 2, 3), [0, 1, 2**23, 2**23]], (0, 2**23, 2**23, 2)),
        (FUSED, [zeros(1, 2, 3), [1, 0, 2**23, 2**23], zeros(1, 0, 2, 2)], (1, 0, 2**23, 2**23)),
    ],
)
def test_empty_outputs(name, inputs, due):
    assert run(name, inputs)[0].shape == due


def test_reshape():
    assert reshape(SAMPLER, [(2, 3, 4, 5, 6), (2, 7, 8, 9, 3)]) == [(2, 3, 7, 8, 9)]
    assert reshape(GENERATOR, [(2, 2, 3), (4,)], n=9, h=5, w=6) == [(2, 5, 6, 2)]
    assert reshape(FUSED, [(2, 2, 3), (4,), (2, 3, 9, 9)], generator={"h": 5, "w": 6}) == [(2, 3, 5, 6)]
    with refused(Cause.BAD_REQUEST, "params h and w"):
        reshape(GENERATOR, [(2, 2, 3), (4,)], h=5)
    with refused(Cause.BAD_REQUEST, "params generator.h and generator.w"):
        reshape(FUSED, [(2, 2, 3), (4,), (2, 3, 9, 9)])


THETA, IMAGE = zeros(1, 2, 3), zeros(1, 1, 2, 2)


@pytest.mark.parametrize(
    ("name", "inputs", "params", "cause", "text"),
    [
        (SAMPLER, [zeros(1, 2, 2), zeros(1, 2, 1)], {}, Cause.BAD_SHAPE, "[N, C, H, W] or [N, C, D, H, W]"),
        (SAMPLER, [IMAGE, zeros(1, 2, 2, 2, 2)], {}, Cause.BAD_SHAPE, "input grid must have shape [1, OH, OW, 2]"),
        (SAMPLER, [IMAGE, zeros(2, 2, 2, 2)], {}, Cause.BAD_SHAPE, "input grid"),
        (SAMPLER, [IMAGE, zeros(1, 2, 2, 3)], {}, Cause.BAD_SHAPE, "input grid"),
        (SAMPLER, [zeros(1, 1, 0, 2), zeros(1, 2, 2, 2)], {}, Cause.BAD_SHAPE, "no empty spatial axis"),
        (SAMPLER, [zeros(1, 0, 2**16, 2**15), zeros(1, 2, 2, 2)], {}, Cause.BAD_SHAPE, "pixels in a channel"),
        (SAMPLER, [], {"mode": 2}, Cause.BAD_REQUEST, "param mode must be 0 (bilinear) or 1 (nearest)"),
        (SAMPLER, [], {"padding_mode": 3}, Cause.BAD_REQUEST, "param padding_mode"),
        (GENERATOR, [THETA], {}, Cause.BAD_REQUEST, "params h and w"),
        (GENERATOR, [zeros(1, 3, 4), [1, 1, 2, 2]], {}, Cause.BAD_SHAPE, "input theta"),
        (GENERATOR, [THETA, [2, 2]], {}, Cause.BAD_SHAPE, "input size must hold 4 entries"),
        (GENERATOR, [THETA, [2, 1, 2, 2]], {}, Cause.BAD_SHAPE, "input size must start with 1"),
        (GENERATOR, [THETA, [1, 1, 0, 2]], {}, Cause.BAD_REQUEST, "input size must be from 1"),
        (FUSED, [zeros(2, 2, 3), [2, 1, 2, 2], IMAGE], {}, Cause.BAD_SHAPE, "input theta must have shape [1, 2, 3]"),
        (FUSED, [THETA, [1, 1, 2, 2], zeros(1, 1, 2, 2, 2)], {}, Cause.BAD_SHAPE, "input x"),
        (FUSED, [THETA, [1, 1, 2, 2], zeros(1, 1, 2, 0)], {}, Cause.BAD_SHAPE, "no empty spatial axis"),
        (FUSED, [THETA, [1, 2, 2], IMAGE], {}, Cause.BAD_SHAPE, "input size must hold 4 entries"),
        (FUSED, [THETA, [1, 1, 2, -2], IMAGE], {}, Cause.BAD_REQUEST, "input size must be from 1"),
        (FUSED, [], {"sampler.mode": 2}, Cause.BAD_REQUEST, "param sampler.mode"),
    ],
)
def test_refusals(name, inputs, params, cause, text):
    with refused(cause, text):
        check(name, inputs, **params)
