"""How much a run may take in, and how long the scheduler waits for it to refill."""

import pytest

from tensorpier_server.sharing import costs, merging
from tensorpier_server.targets import Job, Target
from tests.support.arrays import floats


def job_taking(seconds, mergeable=True):
    job = Job(Target("key", "label", merged_rows=64), {"x": floats(1, 4)}, ("y",), size=16, mergeable=mergeable)
    costs.learn(job.target, job.size, 1, seconds)
    return job


def test_one_slow_run_does_not_change_the_prediction_but_two_do():
    job = job_taking(0.001)
    costs.learn(job.target, job.size, 1, 1.0)
    assert costs.predict(job) == pytest.approx(0.001)
    costs.learn(job.target, job.size, 1, 1.0)
    assert costs.predict(job) == pytest.approx(1.0)


@pytest.mark.parametrize(
    ("seconds", "contended", "jobs"), [(0.0001, True, 64), (0.03, True, 3), (0.5, True, 1), (0.5, False, 2)]
)
def test_a_run_is_bounded_in_rows_and_time(seconds, contended, jobs):
    job = job_taking(seconds)
    room = merging.Room(job, contended)
    assert 1 + sum(room.take(job) is not None for _ in range(100)) == jobs


def test_the_pause_awaits_those_answered_for_a_bounded_share_of_the_run():
    job = job_taking(0.005)
    assert merging.gathering_after([job] * 8, 0.04, waiting=8, now=0)[1:] == (16, pytest.approx(0.008))
    assert merging.gathering_after([job] * 8, 0.04, waiting=500, now=0).jobs == 20  # a full run is waiting already
    assert merging.gathering_after([job], 5.0, waiting=3, now=0)[1:] == (0, pytest.approx(0.02))


def test_there_is_no_pause_after_a_short_or_unmergeable_run():
    assert merging.gathering_after([job_taking(0.001)], 0.001, waiting=3, now=0) is None
    assert merging.gathering_after([job_taking(0.05, mergeable=False)], 0.05, waiting=3, now=0) is None
