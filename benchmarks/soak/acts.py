"""What a tenant does. Each act is told its `kind`, under which its requests are judged."""

import asyncio
import contextlib
import time

import numpy as np

from benchmarks.soak import models, wire
from benchmarks.soak.judging import DROPPED, NoAnswerError, caused_by
from benchmarks.soak.models import WIDTH, rotate, triple
from benchmarks.soak.tenant import MAX_QUEUE, QUOTA_BYTES, UPLOAD
from tensorpier import OdlaError
from tensorpier.protocol.errors import Cause
from tests.support import onnx_models

ACTS = {}  # by kind: the act, and how often it is chosen
_ENDLESS = {"steps": np.array(onnx_models.ENDLESS)}
# Over the 2 MiB from which gRPC sends chunks.
_LARGE_ROWS = (2100, 6000)
# gRPC has one code for both.
_NO_ROOM = caused_by(Cause.OVER_QUOTA, Cause.TOO_LARGE)


def act(kind, weight):
    def register(function):
        ACTS[kind] = function, weight
        return function

    return register


async def together(judgements):
    async def to_its_end(judgement):
        with contextlib.suppress(NoAnswerError):
            await judgement

    await asyncio.gather(*map(to_its_end, judgements))


def _top(x, k):
    order = np.argsort(-x, stable=True)[..., :k]
    return [np.take_along_axis(x, order, -1), order.astype(np.int32)]


def _scores(tenant, rows):
    """Without ties."""
    return tenant.random.permuted(np.cumsum(tenant.random.integers(1, 999, (rows, 32)), 1), axis=1).astype(np.float32)


def _shuffler(tenant):
    """Weights for `fully_connected` that reorder 32 columns."""
    order = tenant.random.permutation(32)
    return np.eye(32, dtype=np.float32)[order], order


def _lookup(tenant):
    ids = tenant.random.integers(0, len(onnx_models.TABLE), 12)
    return {"ids": ids}, {"vectors": onnx_models.TABLE[ids]}


# Models and ops


@act("merged models", 16)
async def _merged(tenant, kind):
    rows = [tenant.numbers(tenant.between(1, 2), WIDTH) for _ in range(tenant.between(1, 6))]
    await together(tenant.judge.answers(kind, tenant.any_client().infer("merged", {"x": x}), rotate(x)) for x in rows)


@act("padded models", 12)
async def _padded(tenant, kind):
    rows = [tenant.numbers(tenant.between(1, 3), tenant.between(5, 16)) for _ in range(tenant.between(1, 6))]
    await together(tenant.judge.answers(kind, tenant.any_client().infer("padded", {"x": x}), triple(x)) for x in rows)


@act("sliced models", 0.5)
async def _sliced(tenant, kind):
    x = tenant.numbers(tenant.between(48, 64), WIDTH)
    await tenant.judge.answers(kind, tenant.any_client().infer("sliced", {"x": x}), rotate(x))


@act("evicted models", 2)
async def _evicted(tenant, kind):
    table, ids = tenant.pick(models.TABLES), tenant.random.integers(0, models.TABLE_ROWS, 8)
    await tenant.judge.answers(kind, tenant.any_client().infer(table, {"ids": ids}), models.look_up(table, ids))


@act("a bad input among good ones", 4)
async def _bad_among_good(tenant, kind):
    judge, pier = tenant.judge, tenant.any_client()
    good = [judge.answers(kind, pier.infer("lookup", x), y) for x, y in (_lookup(tenant) for _ in range(3))]
    bad = judge.refuses(kind, pier.infer("lookup", {"ids": np.array([99])}), caused_by(Cause.BAD_REQUEST))
    await together([good[0], bad, *good[1:]])


@act("ops", 12)
async def _ops(tenant, kind):
    pier, x, k, (weights, order) = tenant.any_client(), _scores(tenant, 4), tenant.between(1, 8), _shuffler(tenant)
    await tenant.judge.answers(kind, pier.run_op("topk", [x], {"k": k}), _top(x, k))
    await tenant.judge.answers(kind, pier.run_op("fully_connected", [x, weights]), [x[:, order]])


@act("computations", 5)
async def _computation(tenant, kind):
    judge, (weights, order) = tenant.judge, _shuffler(tenant)

    def build(graph):
        [shuffled] = graph.run_op("fully_connected", [graph.argument("x", np.float32, (None, 32)), weights])
        values, indices = graph.run_op("topk", [graph.infer("triple", {"x": shuffled})["y"]], {"k": 4})
        return {"values": values, "indices": indices}

    computation = await judge.step(kind, tenant.any_client().computation(build))
    batches = [_scores(tenant, tenant.between(1, 4)) for _ in range(3)]
    expected = [dict(zip(("values", "indices"), _top(3 * x[:, order], 4), strict=True)) for x in batches]
    await together(judge.answers(kind, computation.run({"x": x}), y) for x, y in zip(batches, expected, strict=True))
    await judge.step(kind, computation.free())


@act("uploads", 0.1)
async def _upload(tenant, kind):
    """Every tenant's has the same name, and each answers differently."""
    judge, pier, path = tenant.judge, tenant.any_client(), tenant.folder / f"{tenant.name}.onnx"
    factor, x = np.float32(tenant.between(4, 2**20)), tenant.numbers(2, 8)
    onnx_models.save(onnx_models.scale(factor), path)
    await judge.step(kind, pier.upload(path, name=UPLOAD, progress=False))
    await judge.answers(kind, tenant.any_client().infer(UPLOAD, {"x": x}), {"y": factor * x})
    await judge.step(kind, pier.unload(UPLOAD))
    await judge.refuses(kind, pier.infer(UPLOAD, {"x": x}), caused_by(Cause.NOT_FOUND))


# Resident tensors


@act("put tensors", 6)
async def _put(tenant, kind):
    """They survive any fault."""
    judge, pier, x = tenant.judge, tenant.any_client(), tenant.numbers(tenant.pick([1, 1, 80, 1100]), WIDTH)
    resident = await judge.step(kind, pier.put(x))
    kept = (await judge.step(kind, tenant.any_client().infer("triple", {"x": resident}, keep=True)))["y"]
    await judge.answers(kind, kept.numpy(), 3 * x)
    await judge.answers(kind, resident.numpy(), x)
    await judge.step(kind, kept.free())
    await judge.step(kind, resident.free())


@act("tensors kept in the worker", 4)
async def _kept(tenant, kind):
    judge, pier, lost = tenant.judge, tenant.any_client(), tenant.lost_from_now()
    x, (weights, order) = _scores(tenant, 8), _shuffler(tenant)
    [kept] = await judge.step(kind, pier.run_op("fully_connected", [x, weights], keep=True), lost)
    await judge.answers(kind, pier.run_op("topk", [kept], {"k": 3}), _top(x[:, order], 3), lost)
    await judge.answers(kind, kept.numpy(), x[:, order], lost)
    # Its handle is left to the garbage collector.


@act("tensors changed in place", 3)
async def _attention(tenant, kind):
    """Every key is alike, so each answer is the mean of the values so far."""
    judge, pier, lost = tenant.judge, tenant.any_client(), tenant.lost_from_now()
    caches = [await judge.step(kind, pier.put(np.zeros((1, 4, 8), np.float32))) for _ in range(2)]
    values = tenant.numbers(1, 4, 8)
    for start, end in ((0, 1), (1, 2)):
        blank = np.zeros((1, 1, 8), np.float32)
        call = pier.run_op("attention", [blank, blank, values[:, start:end], *caches], {"pos": start})
        await judge.answers(kind, call, [values[:, :end].mean(1, keepdims=True)], lost)
    for cache in caches:
        await judge.step(kind, cache.free())


@act("evictable tensors", 2)
async def _evictable(tenant, kind):
    judge, pier, x = tenant.judge, tenant.any_client(), tenant.numbers(tenant.between(1, 1500), WIDTH)
    resident = await judge.step(kind, pier.put(x, residency="first_victim"), _NO_ROOM)
    await asyncio.sleep(tenant.random.uniform(0, 0.5))
    await judge.answers(kind, pier.infer("triple", {"x": resident}), triple(x), caused_by(Cause.EVICTED))
    await judge.step(kind, resident.free())


@act("puts over a quota", 0.3)
async def _over_quota(tenant, kind):
    judge, pier, most = tenant.judge, tenant.any_client(), np.zeros(QUOTA_BYTES * 2 // 3, np.uint8)
    resident = await judge.step(kind, pier.put(most))
    await judge.refuses(kind, pier.put(most), _NO_ROOM)
    await judge.step(kind, resident.free())


# Ways to travel


async def _large(tenant, kind, door, shared_memory):
    x = tenant.numbers(tenant.between(*_LARGE_ROWS), WIDTH)
    await tenant.judge.answers(kind, tenant.clients[door, shared_memory].infer("triple", {"x": x}), triple(x))


act("large, in shared memory", 2)(lambda tenant, kind: _large(tenant, kind, tenant.pick(["http", "grpc"]), True))
act("large, in chunks", 1)(lambda tenant, kind: _large(tenant, kind, "grpc", False))
act("large, in a body", 1)(lambda tenant, kind: _large(tenant, kind, "http", False))


async def _next_of(results):
    if isinstance(result := await anext(results), OdlaError):
        raise result
    return result


@act("maps", 2)
async def _map(tenant, kind):
    pier, batches = tenant.any_client(), [_scores(tenant, 1) for _ in range(tenant.between(10, 80))]
    options = {"progress": False, "return_exceptions": True}
    if tenant.pick([True, False]):
        results, expected = pier.map("triple", [{"x": x} for x in batches], **options), map(triple, batches)
    else:
        results = pier.map_op("topk", [[x] for x in batches], {"k": 4}, **options)
        expected = (_top(x, 4) for x in batches)
    async with contextlib.aclosing(results):
        # Now and then the loop is left early.
        for _, right in zip(range(tenant.pick([5, 80, 80])), expected, strict=False):
            await tenant.judge.answers(kind, _next_of(results), right)


def _mixed_requests(tenant):
    """A model, its inputs and its answer, a few times over."""
    for _ in range(tenant.between(2, 8)):
        x = tenant.numbers(1, WIDTH)
        yield tenant.pick(
            [("triple", {"x": x}, triple(x)), ("merged", {"x": x}, rotate(x)), ("lookup", *_lookup(tenant))]
        )


@act("Triton's streams", 3)
async def _stream(tenant, kind):
    requests = list(_mixed_requests(tenant))
    async with wire.grpc_stream(tenant.server, tenant.key) as stream:
        for model, inputs, _ in requests:
            await stream.write(wire.stream_request(model, inputs))
        await stream.done_writing()
        for _, _, expected in requests:
            await tenant.judge.answers(kind, wire.stream_reply(stream), expected)


@act("pipelined JSON", 3)
async def _json(tenant, kind):
    requests = list(_mixed_requests(tenant))
    async with wire.http_connection(tenant.server) as (reader, writer):
        writer.write(b"".join(wire.json_request(tenant.key, model, inputs) for model, inputs, _ in requests))
        for _, _, expected in requests:
            await tenant.judge.answers(kind, wire.json_reply(reader), expected)


@act("bursts over max_queue", 0.3)
async def _burst(tenant, kind):
    rows, full = [tenant.numbers(1, WIDTH) for _ in range(2 * MAX_QUEUE)], caused_by(Cause.QUEUE_FULL)
    async with tenant.connect(tenant.pick(["http", "grpc"])) as pier:
        await together(tenant.judge.answers(kind, pier.infer("merged", {"x": x}), rotate(x), full) for x in rows)


# Giving up. Each ends with a plain request, which would get any answer that was left over.


def _timed_out_after(seconds):
    """Timers round to a millisecond or two."""
    due = time.perf_counter() + seconds - 0.005
    return lambda error: error.cause is Cause.TIMEOUT and time.perf_counter() >= due


def _any_request(tenant):
    model, rows, answer = tenant.pick(
        [("merged", 2, rotate), ("merged", 2, rotate), ("sliced", 32, rotate), ("triple", _LARGE_ROWS[0], triple)]
    )
    x = tenant.numbers(rows, WIDTH)
    return model, {"x": x}, answer(x)


async def _follow_up(tenant, kind, pier):
    x = tenant.numbers(1, 8)
    await tenant.judge.answers(kind, pier.infer("triple", {"x": x}), triple(x))


@act("deadlines", 4)
async def _deadline(tenant, kind):
    pier, seconds, (model, inputs, expected) = (
        tenant.any_client(),
        tenant.random.uniform(0.002, 0.2),
        _any_request(tenant),
    )
    late = _timed_out_after(seconds)
    await together([tenant.judge.answers(kind, pier.infer(model, inputs, timeout=seconds), expected, late)])
    await _follow_up(tenant, kind, pier)


@act("endless runs with a timeout", 0.5)
async def _endless(tenant, kind):
    seconds, x = tenant.random.uniform(0.01, 0.2), tenant.numbers(1, 8)
    async with wire.http_connection(tenant.server) as (reader, writer):
        late = _timed_out_after(seconds)
        writer.write(wire.json_request(tenant.key, "spin", _ENDLESS, timeout=round(seconds * 1e6)))
        await tenant.judge.refuses(kind, wire.json_reply(reader), late)
        writer.write(wire.json_request(tenant.key, "triple", {"x": x}))
        await tenant.judge.answers(kind, wire.json_reply(reader), triple(x))


@act("cancellations", 4)
async def _cancel(tenant, kind):
    pier, (model, inputs, expected) = tenant.any_client(), _any_request(tenant)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(
            tenant.judge.answers(kind, pier.infer(model, inputs), expected), tenant.random.uniform(0.001, 0.1)
        )
    await _follow_up(tenant, kind, pier)


@act("disconnects", 3)
async def _disconnect(tenant, kind):
    x, pause = tenant.numbers(tenant.pick([1, 100]), WIDTH), tenant.random.uniform(0, 0.1)
    model, inputs = tenant.pick([("triple", {"x": x}), ("merged", {"x": x[:1]}), ("spin", _ENDLESS)])
    if tenant.pick([True, False]):
        request = wire.json_request(tenant.key, model, inputs)
        async with wire.http_connection(tenant.server) as (_, writer):
            writer.write(request[: tenant.pick([len(request), tenant.between(1, len(request))])])
            await asyncio.sleep(pause)
    else:
        async with wire.grpc_stream(tenant.server, tenant.key) as stream:
            await stream.write(wire.stream_request(model, inputs))
            await asyncio.sleep(pause)
    tenant.judge.note(kind, DROPPED)
    await _follow_up(tenant, kind, tenant.any_client())


@act("clients that leave their tensors", 1)
async def _leave(tenant, kind):
    """Only its lease frees such a tensor."""
    x = tenant.numbers(4, WIDTH)
    async with tenant.connect(tenant.pick(["http", "grpc"])) as pier:
        resident = await tenant.judge.step(kind, pier.put(x))
    await tenant.judge.answers(kind, tenant.any_client().run_op("relu", [resident]), [x])
