"""What a tenant does with generation, Python models and sequences."""

import asyncio
import contextlib

import numpy as np

from benchmarks.soak import stateful_models, wire
from benchmarks.soak.acts import act, together
from benchmarks.soak.judging import DROPPED
from benchmarks.soak.stateful_models import DECODER

_GREEDY = {"temperature": 0, "max_tokens": stateful_models.COMPLETION_TOKENS}
_ENDLESS = 10**9


async def _all_of(responses):
    return [each async for each in responses]


async def _first_of(responses, count):
    """The rest is dropped."""
    async with contextlib.aclosing(responses):
        return [await anext(responses) for _ in range(count)]


# Generation. No fault of the worker's excuses a token that is lost or repeated.


def _any_chat(tenant):
    return tenant.pick(stateful_models.chats(tenant.folder / "models" / DECODER))


async def _text_of(pieces):
    return "".join(await _all_of(pieces))


async def _generate(tenant, kind):
    messages, answer = _any_chat(tenant)
    await tenant.judge.answers(kind, _text_of(tenant.any_client().generate(DECODER, messages, **_GREEDY)), answer)


@act("generation", 2)
async def _generation(tenant, kind):
    await together(_generate(tenant, kind) for _ in range(tenant.between(1, 3)))


@act("OpenAI's streams", 1)
async def _chat(tenant, kind):
    messages, answer = _any_chat(tenant)
    async with wire.http_connection(tenant.server) as (reader, writer):
        writer.write(wire.chat_request(tenant.key, DECODER, messages, **_GREEDY))
        await tenant.judge.answers(kind, _text_of(wire.chat_pieces(reader)), answer)


@act("dropped generation", 1)
async def _dropped_generation(tenant, kind):
    messages, fields = _any_chat(tenant).messages, {"max_tokens": 100, "ignore_eos": True}
    if tenant.pick([True, False]):
        pieces = tenant.any_client().generate(DECODER, messages, **fields)
        await tenant.judge.step(kind, _first_of(pieces, tenant.between(1, 5)))
    else:
        async with wire.http_connection(tenant.server) as (_, writer):
            writer.write(wire.chat_request(tenant.key, DECODER, messages, n=3, **fields))
            await asyncio.sleep(tenant.random.uniform(0, 0.2))
    tenant.judge.note(kind, DROPPED)
    await _generate(tenant, kind)


# Python models. A request that has not responded is rerun after its instance's death.


@act("Python models", 5)
async def _python(tenant, kind):
    rows = [tenant.numbers(tenant.between(1, 2), tenant.pick([8, 8, 100_000])) for _ in range(tenant.between(1, 4))]
    await together(tenant.judge.answers(kind, _y_of(tenant, "doubles", x), {"y": 2 * x}) for x in rows)


@act("Python models that call others", 2)
async def _calls(tenant, kind):
    x = tenant.numbers(1, 8)
    await tenant.judge.answers(kind, _y_of(tenant, "calls", x), {"y": 3 * x + 1})


def _y_of(tenant, model, x):
    return tenant.any_client().infer(model, {"x": x}, outputs=["y"])


async def _count(tenant, kind, read, sent):
    x, lost = tenant.numbers(tenant.pick([8, 8, 20_000])), tenant.instance_lost_from_now()
    responses = tenant.any_client().stream("counts", {"x": x}, parameters={"count": sent})
    call = _all_of(responses) if read == sent else _first_of(responses, read)
    await tenant.judge.answers(kind, call, [{"y": x + number} for number in range(read)], lost)


@act("Python models' streams", 2)
async def _stream(tenant, kind):
    await _count(tenant, kind, count := tenant.between(0, 20), count)


@act("dropped streams", 2)
async def _dropped_stream(tenant, kind):
    await _count(tenant, kind, tenant.between(1, 5), _ENDLESS)


# Sequences. The state that the server holds outlasts every fault.


async def _add_up(tenant, kind, model, lost=None):
    """Tenants choose the same ids. A sequence is ended by its last request, by its client, or by being idle."""
    steps = tenant.numbers(tenant.between(1, 8), 1, 8)
    sequence = tenant.any_client().sequence(model, id=tenant.next_sequence_id())
    ending = tenant.pick(["request"] * 5 + ["client"] * 4 + ["idle"])
    async with contextlib.nullcontext() if ending == "idle" else sequence:
        for number, total in enumerate(np.cumsum(steps, 0), 1):
            call = sequence.infer(
                {"x": steps[number - 1]}, outputs=["y"], end=ending == "request" and number == len(steps)
            )
            await tenant.judge.answers(kind, call, {"y": total}, lost)
            await asyncio.sleep(tenant.random.uniform(0, 0.05))


act("sequences", 3)(lambda tenant, kind: _add_up(tenant, kind, "sums"))
act("Python models' sequences", 3)(
    lambda tenant, kind: _add_up(tenant, kind, "python_sums", tenant.instance_lost_from_now())
)
