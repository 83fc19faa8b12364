"""Random programs of safe and unsafe ops. Whatever is proved independent must give each row what it gives alone."""

from collections import Counter
from random import Random

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tensorpier_server.spec.description import RowVerdict
from tests.support.torch_models import Function, Loaded, save

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # within torch

SIDE = 4  # of every axis, and the number of rows too, so that no mistake shows as a shape that does not fit
TABLE = torch.linspace(-1, 1, SIDE * SIDE).view(SIDE, SIDE)


def _numbers(x, pick):
    """Mostly `arange(len(x))`, and else a near miss."""
    numbers = torch.arange(x.shape[0])
    misses = [lambda: numbers.flip(0), lambda: numbers - 1, lambda: numbers.roll(1), lambda: numbers * 0]
    return pick([lambda: numbers] * 8 + misses)()


def _axis(x, pick):
    return pick([0, *range(1, x.ndim), *range(1 - x.ndim, 0), -1])


def _by_row(x, pick):
    columns = pick([lambda: torch.arange(x.shape[1])[None], lambda: -(x.flatten(1)[:, :2] > 0).long()])()
    indices = _numbers(x, pick)[:, None], columns
    return x[indices[:: pick([1, 1, 1, -1])]]


def _moved_and_back(x, pick):
    axis = _axis(x, pick)
    moved = pick([torch.clone, torch.Tensor.contiguous, lambda y: y.cumsum(_axis(x, pick))])(x.transpose(0, axis))
    return pick([lambda: moved.transpose(0, axis)] * 3 + [lambda: moved.reshape(x.shape)])()


def _tiled(x, pick):
    copies = TABLE[: pick([1, 2])].repeat(pick([x.shape[0], x.shape[0], 2 * x.shape[0]]), 1)
    return x + copies.view(x.shape[0], -1).sum(1).view(-1, *[1] * (x.ndim - 1))


MOVES = [
    _by_row,
    _by_row,
    _moved_and_back,
    _tiled,
    lambda x, pick: x[_numbers(x, pick)],
    lambda x, pick: x[:, torch.tensor([1, 0])],
    lambda x, pick: TABLE[pick([lambda: x.argmax(-1) % SIDE] * 3 + [lambda: _numbers(x, pick)])()],
    lambda x, pick: pick([x, x, TABLE]).gather(_axis(x, pick), (x > 0).long() * pick([0, 1])),
    lambda x, pick: x.index_select(_axis(x, pick), torch.tensor([0, 0])),
    lambda x, pick: x.repeat([pick([1, 1, 1, 2]) for _ in x.shape]),
    lambda x, pick: x.flatten(0, 1),
    lambda x, pick: x.reshape(-1, pick([2, SIDE])),
    lambda x, pick: x.unflatten(0, (-1, pick([2, SIDE]))),
    lambda x, pick: x.softmax(_axis(x, pick)),
    lambda x, pick: x.max(pick([TABLE[0], TABLE[:1], x.flip(-1)])),
    lambda x, pick: x @ pick([TABLE, x.transpose(-1, -2)]),
    lambda x, pick: functional.layer_norm(x, x.shape[-1:], eps=0.1),
]


def _random_function(random):
    """Three moves that run on the example, with their choices fixed by seeds, and then one row for each row in."""

    def function(x):
        y = x
        for move, seed in steps:
            y = move(y, Random(seed).choice)
        return y.reshape(x.shape[0], -1)

    steps = []
    while len(steps) < 3:
        steps.append((random.choice(MOVES), random.random()))
        try:
            function(torch.ones(SIDE, SIDE, SIDE))
        except (RuntimeError, IndexError):
            steps.pop()
    return function


def explore(seed, path, tally):
    x = torch.randn(SIDE + 2, SIDE, SIDE, generator=torch.Generator().manual_seed(seed))
    function = _random_function(Random(seed))
    loaded = Loaded(save(path, Function(function), x[:SIDE], shapes=({0: Dim.AUTO},)))
    description = loaded.description
    # Guards on the number of rows are the server's to check.
    if (
        description.rows is RowVerdict.INDEPENDENT
        and not description.shape_rules.on_rows
        and description.shape_rules.least_rows < 2
    ):
        (whole,) = loaded({"x": x.numpy()}).values()
        alone = torch.cat([function(row[None]) for row in x])
        torch.testing.assert_close(torch.from_numpy(whole), alone, atol=1e-4, rtol=1e-4, msg=f"seed {seed}")
        tally[True] += 1
    else:
        tally[False] += 1


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 100), marks=pytest.mark.slow)], ids=str)
def test_whatever_is_proved_gives_each_row_what_it_gives_alone(tmp_path, seeds):
    tally = Counter()
    for seed in seeds:
        explore(seed, tmp_path / f"{seed}.pt2", tally)
    assert min(tally[True], tally[False]) >= len(seeds) / 4, tally
