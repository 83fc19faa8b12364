"""The soak's checks can fail."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.soak import overload, resources
from benchmarks.soak.judging import (
    ALLOWED,
    CUT_OFF,
    FORBIDDEN,
    RIGHT,
    UNANSWERED,
    WRONG,
    Judge,
    NoAnswerError,
    begin_act,
    caused_by,
)
from tensorpier._calls import ConnectionLostError
from tensorpier.protocol.errors import Cause, UnavailableError
from tensorpier_server.common.memory_files import create_memory_file

ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
LATE = caused_by(Cause.TIMEOUT)


async def reply(outcome):
    if outcome is None:
        await asyncio.Event().wait()
    if isinstance(outcome, Cause):
        raise outcome.error("no")
    return outcome


def verdict_of(ask):
    judge = Judge(patience=0.01)
    with contextlib.suppress(NoAnswerError):
        asyncio.run(ask(judge))
    [verdict] = judge.counts["kind"].elements()
    assert bool(judge.failures) == (verdict not in (RIGHT, ALLOWED, CUT_OFF))
    assert bool(judge.unproven(["kind"])) == (verdict != RIGHT)
    return verdict


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        ({"y": ROWS.copy()}, RIGHT),
        ({"y": ROWS[::-1]}, WRONG),
        ({"y": ROWS[:1]}, WRONG),
        ({"y": ROWS.astype(np.float64)}, WRONG),
        ({"z": ROWS}, WRONG),
        (Cause.TIMEOUT, ALLOWED),
        (Cause.INTERNAL, FORBIDDEN),
        (None, UNANSWERED),
    ],
)
def test_an_answer_must_be_its_requests_own(outcome, verdict):
    assert verdict_of(lambda judge: judge.answers("kind", reply(outcome), {"y": ROWS}, LATE)) == verdict


@pytest.mark.parametrize(("outcome", "verdict"), [(Cause.TIMEOUT, RIGHT), (Cause.INTERNAL, FORBIDDEN), ([ROWS], WRONG)])
def test_a_refusal_must_be_the_expected_one(outcome, verdict):
    assert verdict_of(lambda judge: judge.refuses("kind", reply(outcome), LATE)) == verdict


@pytest.mark.parametrize(
    ("order", "kind", "verdict"),
    [
        ("act kill", ConnectionLostError, CUT_OFF),
        ("act kill", UnavailableError, FORBIDDEN),
        ("kill act", ConnectionLostError, FORBIDDEN),
        ("act", ConnectionLostError, FORBIDDEN),
        ("kill", ConnectionLostError, FORBIDDEN),
    ],
)
def test_a_front_ends_death_excuses_only_a_lost_connection_of_an_act_that_it_overlaps(order, kind, verdict):
    async def ask(judge):
        for event in order.split():
            if event == "act":
                begin_act()
            else:
                with judge.dropping_connections():
                    pass
        judge.failed("kind", kind(Cause.UNAVAILABLE, "no"))

    assert verdict_of(ask) == verdict


@pytest.mark.parametrize("leaks", [False, True])
def test_a_leak_of_shared_memory_and_descriptors_shows_and_steady_use_does_not(leaks):
    samples = []
    with contextlib.ExitStack() as held:
        for _ in range(resources.FEWEST_SAMPLES):
            for _ in range(4):
                held.callback(os.close, descriptor := create_memory_file("leak"))
                os.posix_fallocate(descriptor, 0, 2**20)
            samples.append(resources.sample(psutil.Process()))
            if not leaks:
                held.close()
    growing = {trend.resource for trend in resources.trends(samples) if not trend.level}
    assert growing == ({"shared memory, MiB", "descriptors"} if leaks else set())


@pytest.mark.parametrize(("growth", "level"), [(lambda at: 2 * at, False), (lambda at: 900 * (at == 28), True)])
def test_steady_growth_of_any_resource_shows_and_a_burst_does_not(growth, level):
    samples = [resources.Sample(at, 1, dict.fromkeys(resources.SLACK, 10 * growth(at))) for at in range(30)]
    assert {trend.level for trend in resources.trends(samples)} == {level}


@pytest.mark.parametrize(
    ("last", "complaint"), [((200, 95), ""), ((200, 85), "0.85 of its peak"), ((150, 100), "only 1.50 times")]
)
def test_a_collapse_or_too_little_load_shows(last, complaint):
    steps = [overload.Step(*each) for each in ((50, 50), (100, 100), (150, 98), last)]
    found = list(overload.shortfalls(100, steps))
    assert [complaint in each for each in found] == [True] * bool(complaint)


@pytest.mark.slow
@pytest.mark.parametrize("frontends", [1, 3])
def test_a_brief_mix_passes(frontends):
    command = [sys.executable, "-m", "benchmarks.soak", "--only=mix", "--minutes=0.2", f"--frontends={frontends}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("kills of a front end" in done.stdout) == (frontends > 1)


@pytest.mark.slow
def test_brief_restarts_pass():
    command = [sys.executable, "-m", "benchmarks.soak", "--only=restarts", "--minutes=0.1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
