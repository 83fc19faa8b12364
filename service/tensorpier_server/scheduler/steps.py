"""Continuous batching: a decoder's step is a batch of the fair queue, and its sequences return to the queue after it.

Every sequence that is decoding joins the step, unless its sender is ahead of its turn. Chunks of prompts fill the rest.
"""

import operator
from collections.abc import Collection, Hashable, Iterator

from tensorpier.protocol.errors import Cause
from tensorpier_server.executor.lane import BatchCall
from tensorpier_server.scheduler.costs import CostModel
from tensorpier_server.scheduler.fair_queue import FairQueue
from tensorpier_server.scheduler.requests import Batch, Entry, Request
from tensorpier_server.spec import text
from tensorpier_server.spec.jobs import Job, Timing
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.spec.text import Piece

# What a token counts for in the cost model, whose unit is a byte of input.
TOKEN_SIZE = 64
# Reading the keys and values of this many tokens costs about as much as a token's pass through the weights, and so
# does attending to the second number from one token. Both hold within a few times from a CPU to an H100.
_READ_TOKENS, _ATTENDED_TOKENS = 512, 8192
# Prompts may stretch a step to this many times its length without them, or to these seconds if that is more.
_STRETCH = 2.0
_CONTENDED_SECONDS, _UNCONTENDED_SECONDS = 0.01, 0.25
# An accelerator has no graph for a step with a prompt, which then takes as long for a few tokens as for this many.
_LEAST_ON_ACCELERATOR, _LEAST_ON_CPU = 256, 16
_LEAD_SECONDS = 0.005
_OUTPUTS = (text.SAMPLED, text.LIKELY_TOKENS, text.LIKELY_LOGPROBS)
_FAILURES = {
    text.NOT_FINITE: (Cause.LIBRARY_FAILED, "gave logits that are not finite; its precision may be too low"),
    text.GRAMMAR_FAILED: (Cause.BAD_REQUEST, "cannot follow the schema of the response_format any further"),
}

_order = operator.attrgetter("order")


def take(queue: FairQueue[Request], first: Entry, restarts: int, on_accelerator: bool, seconds: float) -> list[Entry]:
    """The rest of the step that `first`, which is taken already, leads. Prompts stretch it to `seconds` at most."""
    leader = first.item
    target, costs = leader.job.target, leader.costs
    assert leader.decoding is not None
    _, admission = leader.decoding
    admission.require_holder((restarts, target.key))
    base = costs.predict(TOKEN_SIZE)
    rate = max(0.0, costs.predict(_LEAST_ON_CPU * TOKEN_SIZE) - base) / ((_LEAST_ON_CPU - 1) * TOKEN_SIZE)
    entries, lead, most = [first], max(first.charged, _LEAD_SECONDS), min(target.max_batch_size, admission.step_tokens)

    room = 0  # for the tokens of prompts

    def add_decoding(request: Request) -> float:
        return rate * _cut(request, 1).size

    def add_prompt(request: Request) -> float | None:
        nonlocal room
        if room <= 0:
            return None
        part = _cut(request, room)
        room -= part.rows + _grammar_size(request) // TOKEN_SIZE
        return rate * part.size

    leads_with_prompt = _has_prompt(first)
    size = 0 if leads_with_prompt else _cut(leader, 1).size
    companions = queue.take_companions(first, lead, add_decoding, most - 1, _decoding)
    entries += companions
    size += sum([entry.item.part.size for entry in companions])
    if not leads_with_prompt and not queue:
        return entries
    allowed = _CONTENDED_SECONDS if queue.contended(first) else _UNCONTENDED_SECONDS
    stretched = max(_STRETCH * costs.predict(size or TOKEN_SIZE), allowed)
    room = _prompt_tokens(
        costs,
        size,
        min(stretched, seconds),
        _LEAST_ON_ACCELERATOR if on_accelerator else _LEAST_ON_CPU,
        admission.step_tokens - len(entries) + leads_with_prompt,
        leader.decoding.generation.computed if leads_with_prompt else 0,
    )
    if leads_with_prompt:
        queue.raise_charge(first, base + (add_prompt(leader) or 0.0))
    return entries + queue.take_companions(first, lead, add_prompt, most - len(entries), _with_prompts)


def call_for(entries: list[Entry]) -> tuple[BatchCall, int, Hashable]:
    parts = [entry.item.part for entry in entries]
    key, tokens = parts[0].target.key, sum([part.rows for part in parts])
    shape = key, len(parts).bit_length(), tokens.bit_length()
    return BatchCall(key, [{}], _OUTPUTS, [part.params for part in parts]), sum([part.size for part in parts]), shape


def shares(batch: Batch, seconds: float) -> list[float]:
    """Each pays for its tokens and context. The fixed part falls to the client whose turn it was.

    So others may join its step at their own cost alone, and the fixed part goes round with the turns.
    """
    entries = batch.entries
    leader = entries[0].client
    fixed = min(1.0, entries[0].item.costs.fixed_seconds / seconds) if seconds else 0.0
    each_fixed = fixed / sum([entry.client is leader for entry in entries])
    return [
        (1 - fixed) * entry.item.part.size / batch.size + each_fixed * (entry.client is leader) for entry in entries
    ]


def deliver(queue: FairQueue[Request], batch: Batch, outputs: Tensors, timing: Timing) -> None:
    sampled = enumerate(outputs[text.SAMPLED].tolist())
    target, seconds = batch.entries[0].item.job.target, sum(timing)
    if target.observer is not None:
        target.observer.ran(len(batch.entries), timing)
    for entry in batch.entries:
        request, piece = entry.item, entry.item.part.params
        assert isinstance(piece, Piece)
        assert request.decoding is not None
        generation, admission = request.decoding
        row, token = (0, None) if piece.sampling is None else next(sampled)
        request.timing = Timing(*map(operator.add, request.timing, timing))
        request.run_seconds += seconds
        if request.reply.done():  # it has left or been set aside, and its pages may be another's
            continue
        generation.computed += len(piece.tokens)
        admission.table.index(generation)
        if token is None:
            continue
        if token < 0:
            cause, what = _FAILURES[token]
            request.fail(cause.error(f"{target.label} {what}"))
            continue
        # Only a new token clears it: a death or a failed step may be due to any position before that.
        request.clear_suspicion()
        request.was_in_failed_batch = request.main_lane_only = False
        entry.group = request.decoding.group(request.job)
        queue.move_to_back(entry)  # or its client's other requests would wait for its last token
        generation.tokens.append(token)
        generation.uncompiled = 0
        likely = None
        if (count := generation.sampling.logprobs) is not None:
            likely = outputs[text.LIKELY_TOKENS][row, : 1 + count], outputs[text.LIKELY_LOGPROBS][row, : 1 + count]
        if generation.on_token(token, likely):
            admission.grow(generation)
        else:
            request.succeed({})


def _has_prompt(entry: Entry) -> bool:
    assert entry.item.decoding is not None
    generation, admission = entry.item.decoding
    if generation.pending > 1:
        admission.table.skip_cached(generation)
    return not generation.is_decoding


def _decoding(entries: Collection[Entry]) -> Iterator[Entry]:
    return iter([entry for entry in entries if (own := entry.item.decoding) and own.generation.is_decoding])


def _with_prompts(entries: Collection[Entry]) -> Iterator[Entry]:
    return filter(_has_prompt, sorted(entries, key=_order))


def _prompt_tokens(costs: CostModel, size: int, seconds: float, least: int, most: int, position: int) -> int:
    """How many fit beside the decoding sequences, whose `size` is given."""
    tokens = least
    while tokens < most:
        larger = size + _size(more := tokens * 3 // 2, position)
        if larger > costs.size_limit or costs.predict(larger) > seconds:
            break
        tokens = more
    return min(tokens, most)


def _size(tokens: int, position: int) -> int:
    context = position + tokens
    return int(TOKEN_SIZE * (tokens + context / _READ_TOKENS + tokens * context / _ATTENDED_TOKENS))


def _cut(request: Request, most: int) -> Job:
    """Its part in the next step, whose `rows` are its tokens."""
    assert request.decoding is not None
    generation = request.decoding.generation
    start, sampling = generation.computed, generation.sampling
    tokens = generation.tokens[start : start + most].tolist()
    piece = Piece(generation.serial, start, tokens, generation.pages.tobytes())
    if most >= generation.pending:
        piece.sampling, piece.prompt_length = sampling, generation.prompt_length
        if sampling.needs_history:
            piece.history = generation.tokens.tobytes()
    generation.has_begun = True
    request.part = Job(request.job.target, {}, (), _size(len(tokens), start), piece, len(tokens))
    request.part.size += _grammar_size(request)
    return request.part


def _grammar_size(request: Request) -> int:
    """Compiling a byte of a grammar takes microseconds, within the step that first needs it."""
    assert request.decoding is not None
    piece = request.part.params
    assert isinstance(piece, Piece)
    return 0 if piece.sampling is None else request.decoding.generation.uncompiled
