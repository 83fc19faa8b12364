"""The history of device time, on a given clock."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier_server.telemetry.activity import MAX_CALLERS, STEP_SECONDS, STEPS, Activities, Activity, Latencies
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy

ANONYMOUS = Tenant("anonymous", TenantPolicy(1, 1), keyed=False)


@given(st.lists(st.tuples(st.floats(0, 10), st.floats(0, 10)), max_size=25))
def test_runs_are_spread_over_the_steps_that_they_took(runs):
    activity, now = Activity("a", ""), 1000.0
    for gap, seconds in runs:
        now += gap + seconds
        activity.charge(seconds, now)
    charges = [step.device_seconds for step in activity.steps.values()]
    assert sum(charges) == pytest.approx(sum(seconds for _, seconds in runs))
    assert max(charges, default=0) <= STEP_SECONDS + 1e-9


def test_a_run_that_shared_its_device_is_spread_since_its_start():
    activity = Activity("a", "")
    activity.charge(5.0, 1020.0, started=1000.0)
    assert [activity.step_at(at).device_seconds for at in range(1000, 1020, 2)] == pytest.approx([0.5] * 10)


def test_only_the_last_steps_are_kept():
    activity = Activity("a", "")
    for number in range(10 * STEPS):
        activity.charge(0.5, number * STEP_SECONDS + 1)
    assert len(activity.steps) <= 2 * STEPS
    assert activity.steps.keys() >= set(range(9 * STEPS, 10 * STEPS))


@given(st.lists(st.tuples(st.sampled_from([0, 0, 0, 70]), st.integers(1, 50)), max_size=8))
def test_callers_are_bounded_and_no_time_is_lost(bursts):
    activities, now, sent = Activities(), 1000.0, 0
    for gap, callers in bursts:
        now += gap
        for position in range(callers):
            activity = activities.of(Caller(ANONYMOUS, f"caller {sent}"), now)
            activity.charge(0.01, now)
            if gap and position == 0:  # everyone else has been away
                assert activity.client == f"caller {sent}"
            sent += 1
    assert len(list(activities)) <= MAX_CALLERS + 1
    assert sum(step.device_seconds for each in activities for step in each.steps.values()) == pytest.approx(sent / 100)


@given(st.lists(st.integers(0, 700), max_size=4), st.integers())
def test_merged_latencies_are_the_latest_of_all(counts, seed):
    ends, merged, everything = random.Random(seed).sample(range(sum(counts)), sum(counts)), Latencies(), []
    for count in counts:
        part = Latencies()
        part.extend((end, end / 7) for end in sorted(ends.pop() for _ in range(count)))
        merged.merge(part)
        everything += part
    assert list(merged) == sorted(everything)[-512:]
