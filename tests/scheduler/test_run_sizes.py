"""What a run is predicted to take, and so how much it may take in."""

import pytest

from tensorpier_server.scheduler import batching, chunks, costs
from tests.scheduler.simulation import job, target


def test_one_slow_run_does_not_change_the_prediction_but_two_do():
    model = target()
    for seconds, predicted in ((0.001, 0.001), (1.0, 0.001), (1.0, 1.0)):
        costs.learn(model, 100, seconds)
        assert costs.predict(model, 100) == pytest.approx(predicted)


def test_runs_of_another_size_or_party_count_only_when_there_is_nothing_closer():
    model = target()
    costs.learn(model, 100_000, 1.0, "flood")
    assert costs.predict(model, 984, "light") == pytest.approx(0.01, rel=0.01)
    costs.learn(model, 984, 0.05, "light")
    for _ in range(2):
        costs.learn(model, 984, 3.0, "flood")
    assert [costs.predict(model, 984, principal) for principal in ("light", "flood", "new")] == pytest.approx(
        [0.05, 3, 3]
    )


@pytest.mark.parametrize(
    ("seconds", "contended", "jobs"), [(0.0001, True, 64), (0.03, True, 3), (0.5, True, 1), (0.5, False, 2)]
)
def test_a_run_is_bounded_in_rows_and_time(seconds, contended, jobs):
    each = job(target(), seconds, length=1000)
    costs.learn(each.target, each.size, seconds)
    room = batching.Room(each, batching.longest_run(seconds, contended))
    assert 1 + sum(room.take(each) is not None for _ in range(100)) == jobs


@pytest.mark.parametrize(("fixed", "settled"), [(0.0, [5]), (0.06, range(10, 33))])
def test_slices_grow_until_a_fixed_cost_no_longer_dominates_them(fixed, settled):
    whole = job(target(), 0.01, 64, length=1000)
    costs.learn(whole.target, whole.size // 64, fixed + 0.01)
    for _ in range(12):
        rows = chunks.rows_to_run(whole, 64, costs.predict(whole.target, whole.size), contended=True)
        costs.learn(whole.target, whole.size * rows // 64, fixed + 0.01 * rows)
    assert rows in settled
