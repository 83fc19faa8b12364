"""What a batch is predicted to take, and so how much it may take in."""

import pytest

from tensorpier_server.scheduler import batching
from tensorpier_server.scheduler.costs import CostModel
from tests.scheduler.simulation import job, target


def test_one_slow_run_does_not_change_the_prediction_but_two_do():
    costs = CostModel()
    for seconds, predicted in ((0.001, 0.001), (1.0, 0.001), (1.0, 1.0)):
        costs.learn(100, seconds)
        assert costs.predict(100) == pytest.approx(predicted)


def test_runs_of_another_size_or_principal_count_only_when_there_is_nothing_closer():
    costs = CostModel()
    costs.learn(100_000, 1.0, "flood")
    assert costs.predict(984, "light") == pytest.approx(0.01, rel=0.01)
    costs.learn(984, 0.05, "light")
    for _ in range(2):
        costs.learn(984, 3.0, "flood")
    assert [costs.predict(984, principal) for principal in ("light", "flood", "new")] == pytest.approx([0.05, 3, 3])


def test_two_sizes_give_the_fixed_part_and_the_sizes_around_them():
    costs, row = CostModel(), 600_000
    for rows in (1, 16):
        costs.learn(rows * row, 0.001 + 0.00016 * rows)
    assert costs.fixed_seconds == pytest.approx(0.001, rel=0.01)
    for rows in (2, 9, 20, 32):
        assert costs.predict(rows * row) == pytest.approx(0.001 + 0.00016 * rows, rel=0.01)


def test_a_fixed_part_does_not_make_a_huge_job_look_tiny():
    costs = CostModel()
    for size in (100, 1000):
        costs.learn(size, 0.0001)
    assert costs.predict(100_000_000) > 1


def jobs_in_a_batch(each, costs, contended, may_explore=False):
    seconds = batching.time_for_a_batch(costs, costs.predict(each.size), contended)
    budget = batching.BatchBudget(each, costs, seconds, may_explore)
    return 1 + sum(budget.take(each) is not None for _ in range(100))


@pytest.mark.parametrize(
    ("seconds", "contended", "jobs"), [(0.0001, True, 64), (0.03, True, 3), (0.5, True, 1), (0.5, False, 2)]
)
@pytest.mark.parametrize("length", [1000, 100_000], ids=["8 KB", "800 KB"])
def test_a_batch_is_bounded_in_rows_and_time_and_not_in_bytes(seconds, contended, jobs, length):
    each, costs = job(target(), seconds, length=length), CostModel()
    costs.learn(each.size, seconds)
    assert jobs_in_a_batch(each, costs, contended) == jobs


@pytest.mark.parametrize(("fixed", "per_row", "settled"), [(0.2, 0.001, [64]), (0.0, 0.03, [3])])
def test_larger_batches_are_tried_and_kept_only_if_they_fit(fixed, per_row, settled):
    each, costs = job(target(), per_row, length=1000), CostModel()
    costs.learn(each.size, fixed + per_row)
    for _ in range(20):
        rows = jobs_in_a_batch(each, costs, contended=True, may_explore=True)
        costs.learn(each.size * rows, fixed + per_row * rows)
    assert rows in settled


def test_a_size_that_was_slow_twice_is_tried_again():
    each, costs = job(target(), 0.001, length=1000), CostModel()
    for rows, seconds in [(1, 0.001), (4, 5.0), (4, 5.0), (32, 5.0), (32, 5.0)]:
        costs.learn(each.size * rows, seconds)
    assert jobs_in_a_batch(each, costs, contended=False) < 4
    for _ in range(300):
        rows = jobs_in_a_batch(each, costs, contended=True, may_explore=True)
        costs.learn(each.size * rows, 0.001 * rows)
    assert rows == 64


@pytest.mark.parametrize(("fixed", "settled"), [(0.0, [5]), (0.06, range(10, 33))])
def test_chunks_grow_until_a_fixed_cost_no_longer_dominates_them(fixed, settled):
    whole, costs = job(target(), 0.01, 64, length=1000), CostModel()
    costs.learn(whole.size // 64, fixed + 0.01)
    for _ in range(12):
        rows = batching.rows_of_a_chunk(whole, costs, 64, costs.predict(whole.size), contended=True)
        costs.learn(whole.size * rows // 64, fixed + 0.01 * rows)
    assert rows in settled


def test_slow_values_at_sizes_that_others_do_not_send_are_not_taken_for_a_fixed_part():
    costs = CostModel()
    for size, seconds in [(1, 1.0), (4000, 0.01), (10**7, 1.0)]:
        costs.learn(size, seconds)
    assert batching.time_for_a_batch(costs, 0.01, contended=True) == batching.BATCH_SECONDS
