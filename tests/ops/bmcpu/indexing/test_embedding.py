import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.ops.bmcpu.indexing import draws
from tests.ops.bmcpu.indexing.draws import same
from tests.ops.calls import run, zeros


def test_embedding_agrees_with_torch():
    for rng in draws.generators():
        weight = draws.data(rng, draws.shape(rng, 2))
        indices = draws.indices(rng, len(weight), draws.shape(rng, rng.integers(4), 0)) % len(weight)
        padding = rng.choice([None, draws.axis(rng, len(weight))])
        due = functional.embedding(draws.longs(indices), torch.from_numpy(weight), padding)
        same(run("embedding", [indices, weight], padding_idx=padding), due)


def test_the_pointer_in_embeddings_struct_is_never_read():
    same(run("embedding", [[1], np.eye(2)], b"\xff" * 8), [[0.0, 1.0]])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_agrees_with_torch(mode):
    for rng in draws.generators(60):
        weight = rng.standard_normal(draws.shape(rng, 2)).astype(rng.choice(["f2", "f4", "f8"]))
        used = int(rng.integers(len(weight) + 1))
        count, bags = [(0, 2), (5, 8), (60, 5), (60, 1), (30_000, 900)][rng.integers(5)]
        indices, offsets = rng.integers(len(weight) + 2, size=count), np.sort(rng.integers(count + 1, size=bags))

        [output] = run("embedding_bag", [weight, indices, offsets], num_embeddings=used, mode=mode)

        table = torch.from_numpy(np.vstack([weight[:used], zeros(1, weight.shape[1])])).float()
        entries = draws.longs(np.minimum(indices, used)[offsets[0] :])
        due = functional.embedding_bag(entries, table, draws.longs(offsets - offsets[0]), mode=mode)
        np.testing.assert_allclose(output, due.numpy(), rtol=1e-4, atol=1e-4, strict=True)


def test_an_index_however_large_is_a_row_of_zeros():
    indices = np.uint64([0, 2**64 - 1, 2**63, 2**32])
    same(run("embedding_bag", [[[4, -4]], indices, [0]]), np.float32([[1, -1]]))


def test_a_maximum_keeps_nan_and_minus_infinity():
    weight = [[np.nan, 1, -np.inf], [1, np.nan, -np.inf]]
    same(run("embedding_bag", [weight, [0, 1], [0]], mode="max"), np.float32([[np.nan, np.nan, -np.inf]]))


def test_prefetching_ends_for_a_row_at_the_end_of_int64():
    same(run("embedding_bag", [np.ones((1, 3)), [(2**63 - 3) // 3], [0]]), zeros(1, 3))
