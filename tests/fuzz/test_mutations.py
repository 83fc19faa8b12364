"""The runner can fail."""

import pytest

from tensorpier.protocol.errors import Cause
from tests.fuzz import mutations


def spin():
    while True:
        pass


def fail_with(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (fail_with(KeyError("x")), KeyError),
        (fail_with(Cause.INTERNAL.error("our bug")), mutations.OdlaError),
        (fail_with(Cause.BAD_REQUEST.error("x" * 5000)), AssertionError),
        (fail_with(Cause.BAD_REQUEST.error("\ud800")), UnicodeEncodeError),
        (spin, mutations.Hang),
    ],
)
def test_a_fault_is_shown_with_its_input(monkeypatch, fault, raised):
    monkeypatch.setattr(mutations, "HANG_CPU_SECONDS", 0.2)
    with pytest.raises(raised, match="the input that did it"):
        mutations.fuzz(lambda random: "the input that did it", lambda given: fault(), inputs=1)
