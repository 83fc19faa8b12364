"""An embedder and a chatting tenant while a third floods the chat model, and weights between chat and embeddings."""

import asyncio
from functools import partial
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks import flood_chart, openai_calls, page, prose, shared_server
from benchmarks.measuring import print_header, print_row
from benchmarks.openai_calls import Endpoint, keep_chatting, keep_embedding, meanwhile, wait, wait_until
from benchmarks.shared_server import key_of
from benchmarks.svg import BLUE, ORANGE, RED

_WEIGHTS = {"flood": 1, "embedder": 1, "chatter": 1, "heavy": 3, "light": 1}
_FLOOD_CONNECTIONS, _FLOOD_WORDS, _SHORT_WORDS, _TOKENS, _PACE = 8, 430, 8, 16, 20
_ALONE_FACTOR, _FLOODED_FACTOR, _WEIGHTS_FACTOR = 2, 12, 2  # a prompt of the flood takes about a second
_STREAMS, _ENDLESS_TOKENS, _CONNECTIONS, _ROWS = 8, 2000, 4, 16
_REQUESTS = 64
_SETTLING_SECONDS = 1


class _Calls(NamedTuple):
    """What the two light tenants saw."""

    embeddings: list  # spans
    chats: list  # streams

    @property
    def embedding_milliseconds(self):
        return [1e3 * span.seconds for span in self.embeddings]

    @property
    def first_token_milliseconds(self):
        return [1e3 * stream.first_token.seconds for stream in self.chats if stream.first_token]

    @property
    def next_token_milliseconds(self):
        return [1e3 * gap for stream in self.chats for gap in np.diff(stream.arrivals)]


class _Tenants:
    """Each one's callers, as coroutines that go on until they are cancelled."""

    def __init__(self, server):
        self.server = server
        self._long, self._short = prose.chats(_FLOOD_WORDS, seed=1), prose.chats(_SHORT_WORDS, seed=2)

    def _chat(self, tenant):
        return Endpoint(self.server, "chat", key_of(tenant), {"ignore_eos": True})

    def flooding(self, streams):
        return [keep_chatting(self._chat("flood"), self._long, _TOKENS, streams) for _ in range(_FLOOD_CONNECTIONS)]

    def chatting(self, streams, tenant="chatter", count=1, tokens=_TOKENS):
        return [keep_chatting(self._chat(tenant), self._short, tokens, streams) for _ in range(count)]

    def embedding(self, spans, tenant="embedder", count=1, rows=1, pace=_PACE):
        endpoint, sentences = Endpoint(self.server, "minilm", key_of(tenant)), prose.sentences()
        requests = [openai_calls.embedding_request(endpoint, prose.take(sentences, rows)) for _ in range(_REQUESTS)]
        return [keep_embedding(endpoint, requests, spans, pace) for _ in range(count)]


async def _warm_up(tenants):
    calls = _Calls([], [])
    async with meanwhile([*tenants.embedding(calls.embeddings), *tenants.chatting(calls.chats)]):
        await wait_until(lambda: len(calls.embeddings) > _PACE and len(calls.chats) > 2)


async def _round(tenants, alone, flooded, seconds):
    """Returns the flood's streams that had their first token once the others were calling, and all of its streams."""
    for callers in (partial(tenants.embedding, alone.embeddings), partial(tenants.chatting, alone.chats)):
        await asyncio.sleep(_SETTLING_SECONDS / 2)
        async with meanwhile(callers()):
            await wait(_ALONE_FACTOR * seconds)
    async with meanwhile(tenants.flooding(flood := [])):
        await wait(shared_server.SECONDS_UNTIL_ALONE)
        async with meanwhile([*tenants.embedding(flooded.embeddings), *tenants.chatting(flooded.chats)]):
            span = await wait(_FLOODED_FACTOR * seconds)
            # A tenant that is starved must not go uncounted.
            embedded, last = len(flooded.embeddings), flooded.chats[-1]
            await wait_until(lambda: last.first_token and len(flooded.embeddings) > embedded)
            await wait_until(lambda: any(stream.ended for stream in flood))
    return [stream for stream in flood if stream.first_token and stream.first_token.ended > span.began], flood


def _print_latencies(setting, alone, flooded, flood):
    print_header(f"{setting}. In ms", "Wait", "p50 alone", "p99 alone", "p50 flooded", "p99 flooded", "Samples flooded")
    rows = {
        "The embedder's call": (alone.embedding_milliseconds, flooded.embedding_milliseconds),
        "The third's first token": (alone.first_token_milliseconds, flooded.first_token_milliseconds),
        "The third's next token": (alone.next_token_milliseconds, flooded.next_token_milliseconds),
        "The flood's own first token": ([], flood.first_token_milliseconds),
    }
    for name, sides in rows.items():
        cells = [f"{np.percentile(side, rank):.1f}" if side else "" for side in sides for rank in (50, 99)]
        print_row(name, *cells, str(len(sides[1])))


def _draw(setting, alone, flooded, flood):
    def group(name, what, before, during):
        bars = [("alone, p50", BLUE, np.median(before))] if before else []
        bars += [("flooded, p50", ORANGE, np.median(during)), ("flooded, p99", RED, np.percentile(during, 99))]
        return flood_chart.Group(name, f"{what}; {len(during)} samples", bars)

    groups = [
        group("A tenant that embeds", "a call", alone.embedding_milliseconds, flooded.embedding_milliseconds),
        group("A tenant that chats", "first token", alone.first_token_milliseconds, flooded.first_token_milliseconds),
        group("The flood itself", "first token", [], flood.first_token_milliseconds),
    ]
    title = "Three tenants and two models on one device"
    (page.DOCS / "chat-flood.svg").write_text(flood_chart.draw_groups(title, setting, groups))


async def _flood(tenants, rounds, seconds):
    alone, flooded, flood, whole = _Calls([], []), _Calls([], []), _Calls([], []), []
    for _ in range(rounds):
        counted, streams = await _round(tenants, alone, flooded, seconds)
        flood.chats.extend(counted)
        whole += [stream for stream in streams if stream.ended]
    tokens = np.mean([stream.usage["prompt_tokens"] for stream in whole])
    setting = f"{_FLOOD_CONNECTIONS} connections flood SmolLM2 with prompts of {tokens:.0f} tokens"
    setting += "; a second tenant calls MiniLM, and a third chats"
    _print_latencies(setting, alone, flooded, flood)
    _draw(setting, alone, flooded, flood)


async def _work(tenants, chatter, embedder, seconds):
    """For chat and then for embeddings: tokens or sentences a second, and the device time billed."""
    streams, spans = [], []
    async with meanwhile(tenants.chatting(streams, chatter, _STREAMS if chatter else 0, _ENDLESS_TOKENS)):
        await wait_until(lambda: not chatter or (len(streams) >= _STREAMS and all(one.first_token for one in streams)))
        async with meanwhile(tenants.embedding(spans, embedder, _CONNECTIONS if embedder else 0, _ROWS, pace=None)):
            await wait(_SETTLING_SECONDS if chatter and embedder else shared_server.SECONDS_UNTIL_ALONE)
            before = await asyncio.to_thread(shared_server.usage, tenants.server)
            span = await wait(seconds)
            after = await asyncio.to_thread(shared_server.usage, tenants.server)
    tokens = sum(span.began < arrived < span.ended for stream in streams for arrived in stream.arrivals)
    sentences = _ROWS * sum(span.began < call.ended < span.ended for call in spans)
    billed = [
        after[name]["device_seconds"] - before[name]["device_seconds"] if name else 0 for name in (chatter, embedder)
    ]
    return np.array([tokens, sentences]) / span.seconds, np.array(billed)


async def _weights(tenants, seconds):
    alone = sum([(await _work(tenants, *names, seconds / 2))[0] for names in (("light", None), (None, "light"))])
    title = (
        f"{_STREAMS} streams of chat beside {_CONNECTIONS} connections that embed {_ROWS} sentences a call. "
        f"Alone, they get {alone[0]:.0f} tokens and {alone[1]:.0f} sentences a second"
    )
    columns = ["Tokens, of alone", "Sentences, of alone", "Chat's share of the work", "Of device time"]
    print_header(title, "Weights, chat : embeddings", *columns)
    for names in (("heavy", "light"), ("light", "heavy")):
        # Drift touches both tenants at once, so one long turn will do.
        rates, billed = await _work(tenants, *names, seconds)
        kept, weights = rates / alone, np.array([_WEIGHTS[name] for name in names])
        work, device_time = (each[0] / each.sum() for each in (kept, billed))
        shares = f"{work:.1%}", f"{device_time:.1%}"
        print_row(" : ".join(map(str, weights)), *(f"{each:.2f}" for each in kept), *shares)


async def _measure(tenants, rounds, seconds):
    await _warm_up(tenants)
    await _flood(tenants, rounds, seconds)
    await _weights(tenants, _WEIGHTS_FACTOR * rounds * seconds)


def run(rounds, seconds):
    models = f"--model=chat=hf://{prose.CHAT_REPO}", f"--model=minilm=hf://{prose.EMBEDDER_REPO}"
    with shared_server.start(_WEIGHTS, *models) as server:
        uvloop.run(_measure(_Tenants(server), rounds, seconds))
