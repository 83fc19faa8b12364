"""Translation, on `generate`, as transformers 5 has no pipeline for it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import transformers
from msgspec import Meta

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.transformers.checkpoint import Checkpoint
from tensorpier_server.backends.transformers.pipeline_tasks.base import Parameters, Row, in_groups
from tensorpier_server.backends.transformers.pipeline_tasks.languages import Direction, Languages
from tensorpier_server.backends.transformers.pipeline_tasks.texts import ADVICE, Texts

_GROUP_TEXTS, _GROUP_TOKENS = 16, 1024


class TranslationParameters(Parameters, frozen=True):
    """The parameters of a request for a translation."""

    source_language: str | None = None
    target_language: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    num_beams: Annotated[int, Meta(ge=1, le=8)] | None = None
    truncate: bool = False


class _Text(NamedTuple):
    row: Row
    ids: list[int]  # none for a blank text, to which a model would make up an answer
    direction: Direction


class Translation:
    """Each text in another language, by the search that the model's own files ask for, and never by sampling."""

    parameters = TranslationParameters

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model = checkpoint.model(transformers.AutoModelForSeq2SeqLM)
        self._texts = Texts(checkpoint, self.model)
        self._languages = Languages(self.model, self._texts.tokenizer)
        ends = self.model.generation_config.eos_token_id
        self._ends = set(ends) if isinstance(ends, list) else {ends}
        self.reported: Mapping[str, str] = {"max_tokens": str(self._texts.max_tokens)}

    def answer(self, rows: Sequence[Row], parameters: TranslationParameters) -> Sequence[object]:
        if (parameters.max_tokens or 0) > (most := self._texts.max_tokens):
            raise Cause.BAD_REQUEST.error(f"max_tokens is {parameters.max_tokens}, and the model's limit is {most}")
        return in_groups(
            [self._encode(row, parameters) for row in rows],
            lambda text: len(text.ids),
            _fits,
            lambda group: self._run(group, parameters),
        )

    def _encode(self, row: Row, parameters: TranslationParameters) -> _Text:
        text = self._texts.read(row, parameters.truncate)
        direction = self._languages.direction(text, parameters.source_language, parameters.target_language)
        if not text.strip():
            return _Text(row, [], direction)
        with self._texts.lock:
            if direction.source not in (None, getattr(self._texts.tokenizer, "src_lang", None)):
                self._texts.tokenizer.src_lang = direction.source
            encoded = self._texts.encode(row, direction.prefix + text, parameters.truncate)
        return _Text(row, encoded["input_ids"], direction)

    def _run(self, group: list[_Text], parameters: TranslationParameters) -> list[str]:
        if not group[0].ids:
            return [""] * len(group)
        limit = parameters.max_tokens or self._texts.max_tokens
        search = {**group[0].direction.generation, "do_sample": False, "num_return_sequences": 1}
        if parameters.num_beams is not None:
            search["num_beams"] = parameters.num_beams
        inputs = self._texts.padded([text.ids for text in group], self.model.device)
        # An end token that is forced at the limit would pass a cut text for a whole one.
        sequences = self.model.generate(
            **inputs, **search, max_new_tokens=limit, forced_eos_token_id=None, return_dict_in_generate=False
        )
        generated = sequences[:, 1:].tolist()
        for text, tokens in zip(group, generated, strict=True):
            if self._ends.isdisjoint(tokens) and not parameters.truncate:
                raise text.row.refusal(f"has a translation of more than {limit} tokens (max_tokens); {ADVICE}")
        with self._texts.lock:
            return [self._texts.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in generated]


def _fits(group: list[_Text], text: _Text) -> bool:
    first = group[0]
    is_alike = text.direction.generation == first.direction.generation and len(text.ids) <= 3 * len(first.ids)
    return is_alike and len(group) < _GROUP_TEXTS and (len(group) + 1) * len(text.ids) <= _GROUP_TOKENS
