"""Large tensors of strings: on their way between processes, and through a real server."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier_server.ipc import strings
from tensorpier_server.ipc.arena import Arena, ArenaReader, create_file
from tensorpier_server.ipc.tensors import borrow, pack, unpack
from tensorpier_server.spec.tensors import size_of

ARENA = Arena(create_file())
READER = ArenaReader(ARENA.descriptor)


def texts(shape, longest=12, seed=0):
    chance = np.random.default_rng(seed)
    noise = chance.bytes(longest + 256)
    count = int(np.prod(shape))
    spans = zip(chance.integers(0, 256, count).tolist(), chance.integers(0, longest + 1, count).tolist(), strict=True)
    return np.fromiter((noise[at : at + length] for at, length in spans), object, count).reshape(shape)


SIZES = [((), 3 << 20), ((0, 4), 5), ((3,), 2 << 20), ((9000,), 0), ((700, 30), 9), ((40, 2, 3), 40_000)]


@given(st.sampled_from(SIZES), st.integers(0, 3), st.slices(800), st.booleans())
def test_strings_and_any_slice_of_them_keep_their_values_and_know_their_size(size, seed, rows, transposed):
    sent = texts(*size, seed).T if transposed else texts(*size, seed)
    in_use, lent = [], []
    [(_, got)], unread = borrow(pack([("x", sent)], ARENA, in_use), READER, lent.append)
    assert [array.shape for array in lent] == [array.shape for array in in_use]
    if sent.ndim:
        sent, got = sent[rows], got[rows]
    for steps in unread:
        strings.finish(steps)
    [passed_on] = pack([("x", got)], ARENA, in_use)
    for array in (got, unpack(passed_on, READER), strings.finish(strings.join([got]))):
        assert (array.shape, array.tolist()) == (sent.shape, sent.tolist())
        assert size_of({"x": array}) == sent.nbytes + sum(map(len, sent.flat))


@pytest.mark.parametrize(("count", "longest", "least_steps"), [(100_000, 4, 10), (100, 1 << 18, 10)])
def test_work_on_many_strings_or_on_long_ones_pauses_often(count, longest, least_steps):
    sent = strings.finish(strings.measure(texts((count,), longest)))
    in_use = []
    _, [reading] = borrow(pack([("x", sent)], ARENA, in_use), READER, lambda _: None)
    assert sum(1 for _ in strings.lay_out(sent, ARENA)) >= least_steps
    assert sum(1 for _ in reading) >= least_steps


def test_many_strings_come_back_whole_also_from_a_resident_tensor(pier):
    sent = np.array([f"é{number}".encode() for number in range(30_000)], object).reshape(-1, 3)
    assert pier.infer("identity_bytes", {"x": sent})["y"].tolist() == sent.tolist()
    with pier.put(sent) as resident:
        assert resident.numpy().tolist() == sent.tolist()
        with pier.infer("identity_bytes", {"x": resident}, keep=True)["y"] as kept:
            assert kept.numpy().tolist() == sent.tolist()
