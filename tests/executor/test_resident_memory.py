import numpy as np

from tensorpier_server.ipc.resident_memory import ResidentFile, place_of
from tests.support.arrays import assert_same_bits, floats


def test_a_region_is_reused_only_once_no_view_of_it_lives():
    file, original = ResidentFile(), floats(2, 2**18)
    row = file.copy_in(original)[0]
    place = place_of(row)
    other = file.copy_in(np.zeros_like(original))
    assert place_of(other) != place
    assert_same_bits(row, original[0])
    del row
    assert place_of(file.copy_in(np.ones_like(original))) == place
    assert not other.any()
