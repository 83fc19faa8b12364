from itertools import islice

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.run_context import RunContext
from tests.ops.calls import check, memory_under, process, refused, reshape, run

M = 2**31 - 1
G = M - 1
SEEDS = [1, 42, -1, M, M - 1, 2**63 - 1, -(2**63)]


def draws(seed):
    state = seed % 2**64 % M or 1
    while True:
        state = 16807 * state % M
        yield state - 1


def pick(stream, choices):
    if choices == G:
        return next(stream)
    if choices < G:
        share = (G - 1) // choices
        return next(draw for draw in stream if draw < share * choices) // share
    while (choice := pick(stream, (choices - 1) // G + 1) * G + next(stream)) >= choices:
        pass
    return choice


def seed_that_draws(draw):
    return (draw + 1) * pow(16807, -1, M) % M


@pytest.mark.parametrize(("seed", "count"), [*((seed, 1100) for seed in SEEDS), (7, 600_000)])
def test_floats_follow_the_stream_bit_for_bit(seed, count):
    lower, upper = np.float32(-2.3), np.float32(7.1)
    units = np.array(list(islice(draws(seed), count))).astype(np.float32) / 2**31
    due = np.minimum(units, np.float32(1 - 2**-24)) * (upper - lower) + lower
    [output] = run("random_uniform", [[count]], lower=-2.3, upper=7.1, seed=seed)
    np.testing.assert_array_equal(output, due, strict=True)


def test_the_stream_is_minstd_rand0():
    """The C++ standard fixes its 10000th state."""
    assert run("random_uniform_int", [[10_000], 1, M])[0][-1] == 1043618065


@pytest.mark.parametrize(("draw", "due"), [(0, 0), (G - 1, 1 - 2**-24)])
def test_the_extreme_draws_stay_from_zero_to_below_one(draw, due):
    assert run("random_uniform", [[1]], seed=seed_that_draws(draw))[0].item() == due


def test_floats_without_a_seed_differ_on_every_call():
    [first], [second] = (run("random_uniform", [[20_000]], lower=2, upper=4) for _ in range(2))
    assert not np.array_equal(first, second)
    assert np.histogram(first, 4, (2, 4))[0].min() > 4500


@pytest.mark.parametrize(
    "choices", [1, 2, 3, 1000, 10**7, G // 2, G // 2 + 1, G - 1, G, G + 1, 2 * G, 2 * G + 1, 2**32 - 1]
)
def test_integers_follow_the_stream(choices):
    rng = np.random.default_rng(choices)
    share = max((G - 1) // choices, 1)
    edges = [G - 1, G - 2, share - 1, share, (G - 1) // 2, (G - 1) // 3, share * choices - 1, share * choices]
    for seed in [0, *SEEDS, *(seed_that_draws(draw) for draw in edges)]:
        lowest, count, stream = int(rng.integers(-(2**31), 2**31 - choices)), rng.integers(1, 1500), draws(seed)
        [output] = run("random_uniform_int", [[count], lowest, [lowest + choices]], seed=seed)
        assert output.tolist() == [lowest + pick(stream, choices) for _ in range(count)]


@pytest.mark.parametrize(("name", "bounds"), [("random_uniform", []), ("random_uniform_int", [0, 5])])
class TestBoth:
    @pytest.mark.parametrize(
        ("shape", "params", "due"),
        [([2, 3], {}, (2, 3)), ([2, 3, -1], {"dim": 2}, (2, 3)), ([4], {"dim": 0}, ()), ([M, 0], {}, (M, 0))],
    )
    def test_a_run_follows_the_input(self, name, bounds, shape, params, due):
        assert run(name, [shape, *bounds], shape=[-7], **params)[0].shape == due

    @pytest.mark.parametrize(("params", "due"), [({}, (0, 0, 0)), ({"shape": [4, 5]}, (4, 5, 0)), ({"dim": 0}, ())])
    def test_reshape_follows_the_params(self, name, bounds, params, due):
        assert reshape(name, [(3,), *(() for _ in bounds)], **params) == [due]

    def test_reshape_refuses_a_negative_entry(self, name, bounds):
        with refused(Cause.BAD_REQUEST, "param shape must not be negative"):
            reshape(name, [(2,), *(() for _ in bounds)], shape=[2, -1])

    def test_only_the_output_takes_memory(self, name, bounds):
        process(name, [[1], *bounds])
        with memory_under(17):
            process(name, [[2**22], *bounds])

    def test_a_run_can_be_stopped(self, name, bounds):
        context = RunContext()
        context.stop()
        with refused(Cause.TIMEOUT, "interrupted"):
            process(name, [[2**28], *bounds], context)

    @pytest.mark.parametrize(
        ("shape", "params", "cause", "text"),
        [
            ([2], {"dim": -1}, Cause.BAD_REQUEST, "param dim must be an integer from 0 to 8"),
            ([1] * 9, {"dim": 9}, Cause.BAD_REQUEST, "param dim must be an integer from 0 to 8"),
            ([2], {"dim": 2}, Cause.BAD_REQUEST, "param dim must be at most 1"),
            ([1] * 9, {}, Cause.BAD_SHAPE, "at most 8 entries"),
            ([2, -1], {}, Cause.BAD_REQUEST, "but -1 came"),
            ([[2]], {}, Cause.BAD_SHAPE, "input shape must have shape"),
            (2, {}, Cause.BAD_SHAPE, "input shape must have shape"),
            ([2.0], {}, Cause.BAD_DTYPE, "input shape must hold integers"),
        ],
    )
    def test_refusals(self, name, bounds, shape, params, cause, text):
        with refused(cause, text):
            check(name, [shape, *bounds], **params)


@pytest.mark.parametrize(
    ("params", "text"),
    [({"lower": 2}, "lower must be at most upper"), ({"upper": np.inf}, "but inf"), ({"lower": np.nan}, "but nan")],
)
def test_float_bounds_that_are_refused(params, text):
    with refused(Cause.BAD_REQUEST, text):
        check("random_uniform", [[2]], **params)


@pytest.mark.parametrize(
    ("minval", "maxval", "cause", "text"),
    [
        (3, 3, Cause.BAD_REQUEST, "maxval must be above minval"),
        (0, 2**31, Cause.BAD_REQUEST, "input maxval must be from"),
        (-(2**31) - 1, 0, Cause.BAD_REQUEST, "input minval must be from"),
        ([0, 1], 5, Cause.BAD_SHAPE, "input minval must hold one element"),
    ],
)
def test_integer_bounds_that_are_refused(minval, maxval, cause, text):
    with refused(cause, text):
        check("random_uniform_int", [[0], minval, maxval])
