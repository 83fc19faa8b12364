"""A request to an embedder, a reranker or a text classifier."""

from array import array
from typing import Annotated

import msgspec
import numpy as np

from tensorpier.protocol import text
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array
from tensorpier.protocol.text import Task
from tensorpier_server.engine.text import inputs
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.registry.text.tokenizer import Tokenized
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.spec.jobs import Job, JobResult, Timing
from tensorpier_server.spec.tensors import Tensors, result_too_large, string_array
from tensorpier_server.spec.text import NOT_POOLED, TOKENS, VALUES
from tensorpier_server.tenants.offloading import off_loop_if
from tensorpier_server.tenants.request_context import RequestContext

MAX_TEXTS = 16384
_TOKEN_BYTES = 4


class _Fields(msgspec.Struct):
    truncate: bool = False


class _EmbeddingFields(_Fields):
    prompt_name: str | None = None
    dimensions: Annotated[int, msgspec.Meta(gt=0)] | None = None


class EncoderRequest:
    """Tokenizes a request's texts, runs them as one job, and names the results."""

    def __init__(self, model: TextModel, job: Job, context: RequestContext) -> None:
        assert model.tokenizer is not None
        assert model.text.encoding is not None
        self._model, self._job, self._context = model, job, context
        self._tokenizer, self._encoding = model.tokenizer, model.text.encoding
        self._width, self._prompt, self._unpooled = self._encoding.width, self._encoding.default_prompt, 0
        self._truncate = False
        self._query: Tokenized | None = None
        if context.extras is not None and context.extras.parameters:
            kind = _EmbeddingFields if model.task is Task.EMBEDDING else _Fields
            self._apply(inputs.fields_of(context.extras.parameters, kind, model.target.label))

    async def run(self, scheduler: Scheduler) -> JobResult:
        model, job, context = self._model, self._job, self._context
        rows = await self._tokenize()
        job.rows, tokens = len(rows), sum(map(len, rows)) // _TOKEN_BYTES
        if rows:
            strings = string_array(rows)
            size, batched = strings.nbytes + tokens * _TOKEN_BYTES, model.target.max_batch_size > 0
            packed = Job(model.target, {TOKENS: strings}, (VALUES,), size, None, len(rows), batched, TOKENS)
            packed.private = model.is_private
            result = await scheduler.run(packed, context)
        else:
            result = JobResult({VALUES: np.empty((0, self._width), np.float32)}, 0.0, 0.0, Timing(0.0, 0.0, 0.0))
        scheduler.meter.used_tokens(context.caller, model.target, tokens, 0)
        self._require_finite(result.outputs[VALUES])
        made = self._named(result.outputs[VALUES])
        if text.USAGE in job.outputs:
            made[text.USAGE] = np.array([tokens, 0, 0], np.int32)
        result.outputs = {name: made[name] for name in job.outputs}
        return result

    def _apply(self, fields: _Fields) -> None:
        self._truncate, label, prompts = fields.truncate, self._model.target.label, self._encoding.prompts
        if not isinstance(fields, _EmbeddingFields):
            return
        if fields.prompt_name is not None:
            if fields.prompt_name not in prompts:
                known = ", ".join(map(repr, prompts)) or "none"
                raise Cause.BAD_REQUEST.error(f"{label} has no prompt {quoted(fields.prompt_name)}; it has {known}")
            self._prompt = prompts[fields.prompt_name]
        if (fields.dimensions or 0) > self._width:
            raise Cause.BAD_REQUEST.error(f"dimensions is {fields.dimensions}, but {label} has only {self._width}")
        self._width = fields.dimensions or self._width

    async def _tokenize(self) -> list[bytes]:
        model, given, context = self._model, self._job.inputs, self._context
        name = text.DOCUMENTS
        if model.task is not Task.RERANK:
            name = inputs.one_of(given, (text.TEXT_INPUT, text.INPUT_IDS), model.target.label)
        size = inputs.count_of(given, name, MAX_TEXTS) * self._encoding.width * np.dtype(np.float32).itemsize
        if size > model.max_result_bytes:
            raise result_too_large(str(size), model.max_result_bytes)
        if name == text.INPUT_IDS:
            return await off_loop_if(self._job.size > inputs.LOOP_BYTES, context.caller, self._from_ids)
        if model.task is Task.RERANK:
            query = given[text.QUERY][0]
            self._query = await off_loop_if(len(query) > inputs.LOOP_BYTES, context.caller, self._encode_query, query)
        elif self._prompt and not self._encoding.pools_prompt:
            (prompt,) = self._encode([self._prompt])
            self._unpooled = len(self._tokenizer.single.gaps[0]) + len(prompt.ids)
        rows: list[bytes] = []
        repeated = len(self._query.ids if self._query else self._prompt)
        for start, part, size in inputs.in_parts(given[name]):
            is_heavy = size + len(part) * repeated > inputs.LOOP_BYTES
            made = await off_loop_if(is_heavy, context.caller, self._from_texts, start, part)
            context.reservation.grow(sum(map(len, made)), has_run=context.under_way)
            rows += made
        return rows

    def _encode(self, texts: list[str]) -> list[Tokenized]:
        texts = [each.lower() for each in texts] if self._encoding.lower_case else texts
        return self._tokenizer.encode(texts, self._truncate, self._model.text.truncates_left)

    def _encode_query(self, query: bytes) -> Tokenized:
        return self._encode([self._prompt + inputs.decoded(query, "the query")])[0]

    def _from_texts(self, start: int, part: list[bytes]) -> list[bytes]:
        query, most = self._query, self._model.text.max_tokens
        frame, prompt = (self._tokenizer.single, self._prompt) if query is None else (self._tokenizer.pair, "")
        what = "text {}" if query is None else "document {} with the query"
        texts = [prompt + inputs.decoded(each, f"text {at}") for at, each in enumerate(part, start)]
        rows, room = [], most - frame.size
        for at, own in enumerate(self._encode(texts), start):
            sides = [own] if query is None else [query, own]
            lengths = [len(side.ids) for side in sides]
            if sum(lengths) > room:
                if not self._truncate:
                    raise inputs.too_long(self._model, what.format(at), sum(lengths) + frame.size, sides)
                lengths = _longest_first(lengths, room)
            ids = frame.around(*[self._cut(side.ids, length) for side, length in zip(sides, lengths, strict=True)])
            if not ids:
                raise Cause.BAD_REQUEST.error(f"{what.format(at)} has no tokens")
            ids[: self._unpooled] = [token | NOT_POOLED for token in ids[: self._unpooled]]
            rows.append(array("i", ids).tobytes())
        return rows

    def _from_ids(self) -> list[bytes]:
        model, (before, after), rows = self._model, self._tokenizer.single.gaps, []
        for at, ids in enumerate(inputs.given_ids(model, self._job.inputs)):
            end = len(ids) - len(after)
            # Another tokenizer's ids would give a vector like any other.
            if ids[: len(before)].tolist() != before or ids[max(end, len(before)) :].tolist() != after:
                raise inputs.foreign_ids(model, f"its texts start with {before} and end with {after}")
            if (excess := len(ids) - model.text.max_tokens) > 0:
                if not self._truncate:
                    raise inputs.too_long(model, f"text {at}", len(ids))
                cut = len(before) if model.text.truncates_left else end - excess
                ids = np.delete(ids, slice(cut, cut + excess))
            rows.append(ids.tobytes())
        return rows

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[len(ids) - length :] if self._model.text.truncates_left else ids[:length]

    def _require_finite(self, values: Array) -> None:
        """JSON would have nulls for them, and a classifier would name its first label."""
        if not (is_finite := np.isfinite(values)).all():
            raise Cause.LIBRARY_FAILED.error(
                f"{self._model.target.label} gave values that are not finite for text {is_finite.all(1).argmin()}; "
                "its precision may be too low"
            )

    def _named(self, values: Array) -> Tensors:
        if self._model.task is Task.RERANK:
            return {text.SCORES: values[:, 0].copy()}
        if self._model.task is Task.TEXT_CLASSIFICATION:
            labels = self._model.labels[text.SCORES]
            best = [labels[at].encode() for at in values.argmax(1).tolist()]
            return {text.SCORES: values, text.LABEL: string_array(best)}
        if self._width < values.shape[1]:
            values = values[:, : self._width].copy()
            if self._encoding.normalizes:
                values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), np.finfo(np.float32).tiny)
        return {text.EMBEDDING: values}


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """As the tokenizers library truncates: the longer text gives way, until both have half."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
