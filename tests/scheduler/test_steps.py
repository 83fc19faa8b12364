"""Generation in the fair queue: the real scheduler, admission and page tables, over a pretend decoder."""

import asyncio
import itertools
import random
from functools import partial

import pytest

from tensorpier import OdlaError
from tensorpier.protocol.errors import Cause
from tensorpier_server.ipc.exits import ExitReason
from tests.scheduler import simulation
from tests.scheduler.decoding import FATAL, PAGE_BYTES, REFUSED, STEP_SECONDS, DecodingWorld
from tests.scheduler.simulation import caller, job, target

simulate = partial(simulation.simulate, world=DecodingWorld)
on_both = pytest.mark.parametrize("accelerator", [False, True], ids=["cpu", "accelerator"])
_starts = itertools.count()


def prompt(length):
    """It shares no prefix with another."""
    return [next(_starts) % 4000, next(_starts) % 3999, *range(length - 2)]


def with_quota(who, pages):
    who.tenant.policy = who.tenant.policy._replace(memory=pages * PAGE_BYTES)
    return who


def keep_generating(world, who, connections, length, count):
    async def loop():
        while True:
            await world.generate(who, prompt(length), count)

    world.tasks += [asyncio.create_task(loop()) for _ in range(connections)]


def assert_all_pages_are_back(world, pages, *callers):
    assert (world.admission.table.available, len(world.admission), world.scheduler.queued()) == (pages, 0, 0)
    assert [(each.tenant.memory_bytes, each.tenant.page_bytes) for each in callers] == [(0, 0)] * len(callers)


@pytest.mark.parametrize("seed", range(12))
def test_text_is_right_whatever_happens_to_the_pages(seed):
    """Few pages, shared prefixes, quotas, slow readers, callers that leave, evictions, deaths and another model."""
    draw, pages = random.Random(seed), 24 + 8 * (seed % 3)
    callers = [caller("a"), caller("b", 3), with_quota(caller("c"), 14)]
    callers.append(callers[0]._replace(client="other"))
    stems = [prompt(100) for _ in range(2)]

    async def one(world):
        await asyncio.sleep(draw.uniform(0, 6))
        own = draw.choice(stems)[: draw.randint(1, 100)] + [7] * draw.choice([0, 0, 1, 20])

        def on_text():
            return asyncio.ensure_future(asyncio.sleep(0.2)) if draw.random() < 0.01 else None

        request = world.generate(draw.choice(callers), own, draw.randint(1, 60), on_text)
        if draw.random() < 0.8:
            return await request
        await asyncio.wait([task := asyncio.ensure_future(request)], timeout=draw.uniform(0, 0.5))
        return task.result() if task.done() else task.cancel()

    async def harm(world):
        await asyncio.sleep(draw.uniform(1, 2))
        world.worker.kill(ExitReason.KILLED, "from outside")
        await asyncio.sleep(draw.uniform(2, 3))
        await world.scheduler.pause(world.model.target)
        world.model.target.key = "reloaded"
        await asyncio.sleep(0.1)
        world.scheduler.resume(world.model.target)

    async def scenario(world):
        others = [world.call(caller("d"), job(target(), seconds)) for seconds in (0.002, 0.3, 0.002, 0.3)]
        await asyncio.gather(harm(world), *others, *(one(world) for _ in range(40)))
        await asyncio.sleep(1)
        assert_all_pages_are_back(world, pages, *callers)
        assert world.deaths == 1

    simulate(scenario, pages=pages, accelerator=seed % 2 == 1, trip=0.0002)


@on_both
def test_streams_share_their_steps_and_a_long_prompt_goes_in_chunks(accelerator):
    async def scenario(world):
        streams = [world.generate(caller(f"tenant {at % 4}"), prompt(10), 100) for at in range(16)]
        await asyncio.gather(*streams, world.generate(caller("long"), prompt(3000), 1))
        assert len(world.steps) < 200
        assert max(map(sum, world.steps)) <= 512
        assert any(len(step) > 16 and max(step) > 1 for step in world.steps)

    simulate(scenario, accelerator=accelerator)


def test_a_prefix_is_cached_for_its_own_tenant_alone():
    async def scenario(world):
        own, shared = caller("a"), prompt(100)
        results = [
            await world.generate(who, tokens, 2)
            for who, tokens in [(own, shared), (own, [*shared[:70], 1]), (own, shared[:96]), (caller("b"), shared)]
        ]
        assert [usage for _, usage in results] == [[100, 2, 0], [71, 2, 64], [96, 2, 80], [100, 2, 0]]

    simulate(scenario)


def test_requests_that_come_together_compute_their_common_prefix_about_once():
    async def scenario(world):
        own, shared = caller("a"), prompt(2000)
        await asyncio.gather(*(world.generate(own, [*shared, at], 1) for at in range(8)))
        assert sum(map(sum, world.steps)) < 3000

    simulate(scenario)


@on_both
@pytest.mark.parametrize(("chat_weight", "other_weight"), [(3, 1), (1, 3), (1, 1)])
def test_weights_hold_between_generation_and_another_model(accelerator, chat_weight, other_weight):
    async def scenario(world):
        chat, other = caller("chat", chat_weight), caller("other", other_weight)
        keep_generating(world, chat, 8, 100, 50)
        world.keep_calling(other, job(target(), 0.001, rows=4), connections=8)
        await asyncio.sleep(8)
        assert not world.failures()
        return chat.tenant.device_seconds / other.tenant.device_seconds

    assert simulate(scenario, accelerator=accelerator) == pytest.approx(chat_weight / other_weight, rel=0.15)


@on_both
@pytest.mark.parametrize("pages", [300, 30_000], ids=["pages are short", "pages are plenty"])
def test_a_flood_of_long_prompts_holds_up_nobody(accelerator, pages):
    async def scenario(world):
        keep_generating(world, caller("flood"), 64, 1000, 20)
        await asyncio.sleep(2)
        latencies, light = world.keep_calling(caller("embed"), job(target(), 0.001), gap=0.02), caller("light")
        first_tokens = [(await world.generate(light, prompt(30), 10))[0] for _ in range(10)]
        assert not world.failures()
        longest_step = STEP_SECONDS + 512 * 0.0002
        assert max(first_tokens) < 2 * longest_step
        assert sorted(latencies)[len(latencies) * 9 // 10] < STEP_SECONDS
        assert max(latencies) < longest_step

    simulate(scenario, pages=pages, accelerator=accelerator)


@pytest.mark.parametrize("length", [2, 17], ids=["short", "cached but for one token"])
def test_a_step_compiles_one_large_grammar_at_most(length):
    async def scenario(world):
        own, shared = caller("a"), prompt(length)
        await world.generate(own, shared, 1)
        world.steps.clear()
        await asyncio.gather(*(world.generate(own, shared, 1, grammar="x" * 60_000) for _ in range(6)))
        assert list(map(len, world.steps)) == [1] * 6

    simulate(scenario)


def test_a_clients_other_requests_do_not_wait_for_its_stream():
    async def scenario(world):
        own = caller("a")
        stream = asyncio.create_task(world.generate(own, prompt(10), 300))
        await asyncio.sleep(0.5)
        assert await world.call(own, job(target(), 0.02)) < 0.1
        await stream

    simulate(scenario, short_lane=False)


def test_a_tenant_pays_for_its_own_tokens_and_context():
    async def scenario(world):
        light, heavy = caller("light"), caller("heavy")
        await world.generate(caller("first"), prompt(500), 20)
        keep_generating(world, heavy, 48, 10, 200)
        await world.generate(light, prompt(10), 100)
        alone = 100 * (STEP_SECONDS + 0.0002)
        assert light.tenant.device_seconds < 1.1 * alone
        assert heavy.tenant.device_seconds > 0.7 * alone

    simulate(scenario)


def test_a_reader_that_has_stopped_holds_no_pages_and_goes_on_later():
    async def scenario(world):
        slow, room = caller("slow"), asyncio.get_running_loop().create_future()
        stalled = asyncio.create_task(world.generate(slow, prompt(100), 20, lambda: None if room.done() else room))
        await asyncio.sleep(1)
        assert_all_pages_are_back(world, 10, slow)
        await world.generate(caller("other"), prompt(140), 20)
        room.set_result(None)
        await stalled

    simulate(scenario, pages=10)


def test_a_caller_that_leaves_or_times_out_frees_its_pages_at_once():
    async def scenario(world):
        own = caller("a")
        leaving = asyncio.create_task(world.generate(own, prompt(100), 1000))
        await asyncio.sleep(0.2)
        assert own.tenant.memory_bytes >= 7 * PAGE_BYTES
        leaving.cancel()
        await asyncio.sleep(1e-6)
        assert_all_pages_are_back(world, 100, own)
        with pytest.raises(OdlaError, match="timeout"):
            await world.generate(own, prompt(100), 1000, timeout=0.2)
        assert_all_pages_are_back(world, 100, own)

    simulate(scenario, pages=100)


def test_a_quota_makes_sequences_take_turns_and_refuses_one_that_could_never_end():
    async def scenario(world):
        own, most = with_quota(caller("a"), 8), 0

        def note():
            nonlocal most
            most = max(most, own.tenant.memory_bytes)

        await asyncio.gather(*(world.generate(own, prompt(30), 90, note) for _ in range(4)))
        assert most == 8 * PAGE_BYTES
        with pytest.raises(OdlaError, match=r"129 tokens.*room for the keys and values of 128") as refusal:
            await world.generate(own, prompt(30), 99)
        assert refusal.value.cause is Cause.OVER_QUOTA

    simulate(scenario)


@pytest.mark.parametrize(("token", "cause"), [(FATAL, Cause.WORKER_LOST), (REFUSED, Cause.BAD_REQUEST)])
@on_both
def test_a_sequence_that_breaks_its_step_fails_alone(token, cause, accelerator):
    async def scenario(world):
        innocent = asyncio.gather(*(world.generate(caller("a"), prompt(40), 150) for _ in range(5)))
        await asyncio.sleep(0.2)
        with pytest.raises(OdlaError) as failure:
            await world.generate(caller("culprit"), [*prompt(700), token], 5)
        await innocent
        assert failure.value.cause is cause
        assert world.deaths == 2 * (token == FATAL)
        assert len(world.steps[-10]) == 5  # and they share their steps again

    simulate(scenario, poisons=[ExitReason.CRASHED], accelerator=accelerator)
