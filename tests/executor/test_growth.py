"""When a busy worker gives its working memory back."""

from tensorpier_server.common.process_memory import Growth

MIB = 2**20


def first_excessive(samples):
    growth = Growth(100 * MIB)
    return next((held for held in samples if growth.is_excessive(held * MIB)), None)


def test_what_a_steady_load_needs_is_left_alone():
    assert first_excessive([400, 450, *[430, 500] * 100]) is None


def test_a_slow_rise_is_stopped_early():
    assert first_excessive(range(200, 600)) == 269


def test_a_steep_rise_is_stopped_at_once():
    assert first_excessive([400, 700, 1000]) == 700
