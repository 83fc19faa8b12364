import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import ElementType
from tensorpier_server.ipc import shared_memory
from tests.support.arrays import assert_same_bits, floats, random_bits


def open_ends():
    descriptor = shared_memory.create_file()
    return shared_memory.TensorWriter(descriptor), shared_memory.TensorReader(os.dup(descriptor)), descriptor


TENSORS = st.builds(
    random_bits, st.sampled_from(ElementType), st.sampled_from([(), (0, 2), (3,), (17_001,), (9, 8_001)])
)


@given(st.lists(st.lists(TENSORS, max_size=3), max_size=3))
def test_tensors_held_at_once_keep_their_bits(messages):
    writer, reader, _ = open_ends()
    packed = [writer.pack({str(index): array.T for index, array in enumerate(arrays)}) for arrays in messages]
    for arrays, message in zip(messages, packed, strict=True):
        for sent, got in zip(arrays, reader.unpack(message).values(), strict=True):
            assert_same_bits(got, sent.T)


def test_a_block_is_in_use_while_any_view_of_it_lives():
    writer, reader, _ = open_ends()
    unused = []
    packed = writer.pack({"x": floats(200, 100)})
    view = memoryview(reader.unpack(packed, unused.append)["x"][3:5].ravel().view(np.uint8))
    assert not unused
    del view
    assert unused == packed[1]


@pytest.mark.parametrize(("megabytes", "kept"), [(4, True), (200, False)])
def test_blocks_are_reused_and_only_a_bounded_amount_stays_resident(megabytes, kept):
    writer, _, descriptor = open_ends()
    blocks = set()
    for _ in range(3):
        _, [block] = writer.pack({"x": np.ones(megabytes * 2**20, np.uint8)})
        blocks.add(block)
        writer.release(block)
    assert len(blocks) == 1
    assert (os.fstat(descriptor).st_blocks > 0) == kept


def test_a_lent_array_crosses_without_a_copy_and_an_unsent_one_is_taken_back():
    writer, reader, descriptor = open_ends()
    sent, unsent = (writer.lend((300, 300), np.dtype(np.float32)) for _ in range(2))
    got = reader.unpack(writer.pack({"lent": sent, "other": floats(200, 100)}))
    writer.take_back()
    sent[...] = 7
    assert (got["lent"] == 7).all()
    assert_same_bits(got["other"], floats(200, 100))
    size = os.fstat(descriptor).st_size
    assert np.shares_memory(writer.lend((300, 300), np.dtype(np.float32)), unsent)
    assert os.fstat(descriptor).st_size == size
