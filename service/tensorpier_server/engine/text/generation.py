"""A request to a decoder, from its prompts to its last response."""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from tensorpier.protocol import text
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.engine.text.detokenizer import Detokenizer
from tensorpier_server.engine.text.prompts import Prompt
from tensorpier_server.engine.text.sampling import SamplingFields, sampling_for
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.scheduler.admission import Admission
from tensorpier_server.scheduler.pages import Generation
from tensorpier_server.scheduler.requests import AdmittedSequence
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.scheduler.steps import TOKEN_SIZE
from tensorpier_server.spec.jobs import Job, JobResult, Timing
from tensorpier_server.spec.tensors import Tensors, result_too_large, string_array
from tensorpier_server.tenants.request_context import RequestContext

# As OpenAI reports a token that cannot occur; JSON has no infinity.
_LEAST_LOGPROB = -9999.0


class _Row(NamedTuple):
    """What a response says of one choice."""

    number: int
    text: str
    finish_reason: bytes
    logprobs: list[bytes]  # the JSON of each token's


class _Choice:
    """One sequence of a request, with what has not been sent of it."""

    generation: Generation

    def __init__(self, number: int, detokenizer: Detokenizer, most_tokens: int) -> None:
        self.number = number
        self.detokenizer = detokenizer
        self.tokens_left = most_tokens
        self.finish_reason = b""
        self.texts: list[str] = []
        self.logprobs: list[bytes] = []
        self.reader: Awaitable[None] | None = None  # which is behind

    def take_row(self) -> _Row:
        row = _Row(self.number, "".join(self.texts), self.finish_reason, self.logprobs)
        self.texts, self.logprobs = [], []
        return row


class GenerationRequest:
    """Runs a request's sequences side by side, and sends their text."""

    def __init__(
        self,
        model: TextModel,
        job: Job,
        context: RequestContext,
        fields: SamplingFields,
        scheduler: Scheduler,
        drain: DrainTracker,
    ) -> None:
        assert model.tokenizer is not None
        assert model.text.decoding is not None
        if fields.stream and job.on_partial is None:
            raise Cause.NOT_OFFERED.error(
                "stream is true, but this call takes one response; use ModelStreamInfer or generate_stream"
            )
        self._model, self._tokenizer, self._job, self._context = model, model.tokenizer, job, context
        self._fields, self._scheduler, self._drain = fields, scheduler, drain
        self._end_tokens = frozenset() if fields.ignore_eos else model.text.decoding.end_tokens
        self._send = job.on_partial if fields.stream else None
        self._choices: list[_Choice] = []
        self._unfinished = self._prompt_tokens = self._held_bytes = 0
        self._failure: OdlaError | None = None
        self._spent = JobResult({}, 0.0, 0.0, Timing(0.0, 0.0, 0.0))

    async def run(self, prompts: Sequence[Prompt], grammar: str, admission: Callable[[], Admission]) -> JobResult:
        """`admission` gives that of the device for a prompt."""
        context, fields, runs = self._context, self._fields, []
        is_chat = text.MESSAGES in self._job.inputs
        for prompt in prompts:
            for repeat in range(fields.n):
                detokenizer = Detokenizer(self._tokenizer, () if is_chat else prompt.ids, fields.stops)
                self._choices.append(choice := _Choice(len(self._choices), detokenizer, prompt.most_tokens))
                sampling = sampling_for(self._model, fields, grammar, repeat)
                on_token = partial(self._on_token, choice)
                choice.generation = Generation(context.caller, context.priority, prompt.ids, sampling, on_token)
            runs += [partial(self._run_choice, choice, admission()) for choice in self._choices[-fields.n :]]
        self._unfinished, self._job.rows = len(runs), len(runs)
        waited_before = 0.0 if context.timeline is None else context.timeline.queue_seconds
        try:
            if not fields.exclude_input_in_output:
                self._repeat_prompts()
            if len(runs) == 1:
                await runs[0]()
            else:
                await _side_by_side(runs)
            if context.timeline is not None:  # the sum would count the same wait for each sequence
                context.timeline.queue_seconds = waited_before + self._spent.queue_seconds
            unsent = [each for each in self._choices if self._send is None or each.texts]
            self._spent.outputs = self._outputs([choice.take_row() for choice in unsent], is_final=True)
        finally:
            context.reservation.shrink(self._held_bytes)
            for choice in self._choices:
                del choice.generation  # it refers back to the choice
        return self._spent

    def _repeat_prompts(self) -> None:
        given, repeats = self._job.inputs[text.TEXT_INPUT].tolist(), self._fields.n
        self._hold(repeats * sum(map(len, given)))
        for at, prompt in enumerate(map(bytes.decode, given)):
            for choice in self._choices[at * repeats : (at + 1) * repeats]:
                choice.texts.append(prompt)

    async def _run_choice(self, choice: _Choice, admission: Admission) -> None:
        generation, spent = choice.generation, self._spent
        sequence = AdmittedSequence(generation, admission)
        job = Job(self._model.target, {}, (), TOKEN_SIZE, private=self._model.is_private)
        try:
            while not choice.finish_reason:
                if choice.reader is not None:
                    await self._wait_for(choice.reader)
                    choice.reader = None
                if not (admitted := admission.enter(generation)).done():
                    await self._wait_for(admitted)
                admitted.result()
                if generation in admission.running:
                    result = await self._scheduler.run(job, self._context, decoding=sequence)
                    spent.queue_seconds = max(spent.queue_seconds, result.queue_seconds)
                    spent.device_seconds += result.device_seconds
                    spent.timing = Timing(*map(operator.add, spent.timing, result.timing))
                if self._failure is not None:
                    raise self._failure
                admission.leave(generation)
        finally:
            admission.leave(generation)

    async def _wait_for(self, event: Awaitable[None]) -> None:
        async with self._drain.waiting_until_deadline(self._context, self._scheduler.clock()):
            await event

    def _on_token(self, choice: _Choice, token: int, likely: tuple[Array, Array] | None) -> bool:
        """This runs in the scheduler's callback, which must not raise."""
        generation, detokenizer = choice.generation, choice.detokenizer
        is_first = len(generation.tokens) == generation.prompt_length + 1 and choice.number % self._fields.n == 0
        self._scheduler.meter.used_tokens(generation.caller, self._model.target, generation.prompt_length * is_first, 1)
        choice.tokens_left -= 1
        try:
            new = ""
            if not (has_ended := token in self._end_tokens):
                new = detokenizer.add(token)
                if likely is not None:
                    choice.logprobs.append(logprobs := self._logprobs(*likely))
                    if self._send is None:
                        self._hold(len(logprobs))
            if has_ended or detokenizer.has_stopped or not choice.tokens_left:
                new += detokenizer.finish()
                choice.finish_reason = b"stop" if has_ended or detokenizer.has_stopped else b"length"
                self._unfinished -= 1
            if new or choice.finish_reason:
                choice.texts.append(new)
                if self._send is not None and self._unfinished:
                    choice.reader = self._send(self._outputs([choice.take_row()], is_final=False))
        except OdlaError as failure:
            self._failure = failure
            return False
        return not choice.finish_reason and choice.reader is None

    def _hold(self, size: int) -> None:
        """Unlike generated text, log-probabilities and repeated prompts can outgrow a response."""
        if (total := self._held_bytes + size) > self._model.max_result_bytes:
            raise result_too_large(f"at least {total}", self._model.max_result_bytes)
        self._context.reservation.grow(size, has_run=True)
        self._held_bytes = total

    def _logprobs(self, tokens: Array, logprobs: Array) -> bytes:
        def entry(token: int, logprob: float) -> dict[str, object]:
            raw = self._tokenizer.bytes_of(token)
            return {"token": raw.decode(errors="replace"), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(raw)}

        sampled, *likely = map(entry, tokens.tolist(), logprobs.tolist())
        return msgspec.json.encode(sampled | {"top_logprobs": likely})

    def _outputs(self, rows: list[_Row], is_final: bool) -> Tensors:
        outputs: Tensors = {}
        for name in self._job.outputs:
            if name == text.TEXT_OUTPUT:
                outputs[name] = string_array([row.text.encode() for row in rows])
            elif name == text.INDEX:
                outputs[name] = np.array([row.number for row in rows], np.int32)
            elif name == text.FINISH_REASON:
                outputs[name] = string_array([row.finish_reason for row in rows])
            elif name == text.LOGPROBS:
                outputs[name] = string_array([b"[%b]" % b",".join(row.logprobs) for row in rows])
            elif is_final:
                every = [choice.generation for choice in self._choices]
                firsts = every[:: self._fields.n]
                generated = sum(len(each.tokens) - each.prompt_length for each in every)
                cached = sum(each.cached_tokens for each in firsts)
                outputs[name] = np.array([sum(each.prompt_length for each in firsts), generated, cached], np.int32)
        return outputs


async def _side_by_side(runs: Sequence[Callable[[], Awaitable[None]]]) -> None:
    """The first failure ends them all, and is raised."""
    tasks = [asyncio.ensure_future(run()) for run in runs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
