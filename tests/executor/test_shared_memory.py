"""The arenas, and tensors on their way between two processes."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import ElementType
from tensorpier_server.ipc.arena import SEGMENT_BYTES, Arena, ArenaReader, create_file
from tensorpier_server.ipc.tensors import pack, unpack
from tests.support.arrays import assert_same_bits, floats, random_bits

MIB = 2**20
TENSORS = st.builds(
    random_bits, st.sampled_from(ElementType), st.sampled_from([(), (0, 2), (3,), (17_001,), (9, 8_001)])
)


class Ends:
    def __init__(self, pinned=False):
        self.arena = Arena(create_file(), pinned)
        self.reader = ArenaReader(self.arena.descriptor)

    def megabytes(self):
        return os.fstat(self.arena.descriptor).st_blocks * 512 / MIB

    def filled(self, size, value=1, **options):
        room = self.arena.stage(size, **options)
        room[:] = value
        return room


@given(st.lists(st.lists(TENSORS, max_size=3), max_size=3))
def test_tensors_held_at_once_keep_their_bits(messages):
    ends, in_use = Ends(), []
    packed = [pack([("", array.T) for array in arrays], ends.arena, in_use) for arrays in messages]
    for arrays, message in zip(messages, packed, strict=True):
        for sent, tensor in zip(arrays, message, strict=True):
            assert_same_bits(unpack(tensor, ends.reader), sent.T)


@given(st.lists(st.one_of(st.integers(16_384, 200_000), st.integers(-8, -1), st.none()), max_size=40))
def test_blocks_never_overlap_survive_a_trim_and_join_up_again(steps):
    ends, held = Ends(), []
    for value, step in enumerate(steps, 1):
        if step is None:
            ends.arena.trim()
        elif step > 0:
            held.append((value, ends.filled(step, value)))
        elif held:
            del held[step % len(held)]
        assert all((room == value).all() for value, room in held)
    held.clear()
    assert ends.arena.place_of(ends.arena.stage(SEGMENT_BYTES)).segment == 0


def test_a_view_crosses_without_a_copy_and_keeps_its_block():
    ends = Ends()
    view = np.frombuffer(ends.filled(MIB).data[4099:], np.float32, 100_000)
    assert not np.shares_memory(ends.filled(MIB, 2), view)
    (tensor,) = pack([("x", view)], ends.arena, [])
    got = unpack(tensor, ends.reader)
    view[:] = 7
    assert (got == 7).all()
    assert not got.flags.writeable
    del view
    assert ends.arena.place_of(ends.arena.stage(MIB)).offset == 0


@pytest.mark.parametrize(("pinned", "left"), [(False, 0), (True, 4)])
def test_idle_pages_are_given_back_unless_a_device_has_them_pinned(pinned, left):
    ends = Ends(pinned)
    ends.filled(4 * MIB), ends.filled(2 * MIB, to_keep=True)
    ends.arena.trim()
    assert ends.megabytes() == 6
    ends.arena.trim()
    assert ends.megabytes() == left


def test_a_huge_block_gets_a_segment_of_its_own_and_its_pages_go_at_once():
    ends = Ends()
    room = ends.arena.stage(SEGMENT_BYTES + 1)
    room[-1] = 5
    (tensor,) = pack([("x", room)], ends.arena, [])
    assert unpack(tensor, ends.reader)[-1] == 5
    del room
    assert ends.megabytes() == 0


def test_only_what_was_staged_to_be_kept_is_kept_without_a_copy_and_only_once():
    ends = Ends()
    staged, passing = ends.filled(MIB, to_keep=True), ends.arena.copy(floats(2**16))
    assert ends.arena.keep(staged) is staged
    for array in (staged, passing):
        kept = ends.arena.keep(array)
        assert not np.shares_memory(kept, array)
        assert ends.arena.place_of(kept).segment > 0
        assert_same_bits(kept, array)
