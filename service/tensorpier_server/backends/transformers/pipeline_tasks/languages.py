"""The ways in which translation models are told their languages."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tensorpier.protocol.errors import Cause, quoted

_PAIR = re.compile(r"translation_(\w+?)_to_(\w+)")
_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
_MOST_LISTED = 12


class Direction(NamedTuple):
    """How to ask a model for one pair of languages."""

    prefix: str = ""  # of the text
    source: str | None = None  # for the tokenizer
    generation: Mapping[str, Any] = {}  # arguments of `generate`


class Languages:
    """Finds a request's direction, by T5's prefixes, by language tokens, or as the only one that the model has."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._pairs = {
            match.groups(): Direction(
                settings.get("prefix") or "",
                generation={key: value for key, value in settings.items() if key not in ("prefix", "max_length")},
            )
            for name, settings in (getattr(model.config, "task_specific_params", None) or {}).items()
            if (match := _PAIR.fullmatch(name))
        }
        self._tokens: dict[str, int] = getattr(tokenizer, "lang_code_to_id", None) or {
            code: tokenizer.convert_tokens_to_ids(code)
            for code in tokenizer.get_added_vocab()
            if _NLLB_CODE.fullmatch(code)
        }
        # mBART starts with the language's token, and its successors with an end token before that.
        starts_with_it = type(tokenizer).__name__ == "MBartTokenizer"
        self._target_argument = "decoder_start_token_id" if starts_with_it else "forced_bos_token_id"
        # Marian's
        self._marks = {mark[2:-2]: f"{mark} " for mark in getattr(tokenizer, "supported_language_codes", ())}
        self._only = getattr(tokenizer, "source_lang", None), getattr(tokenizer, "target_lang", None)

    def direction(self, text: str, source: str | None, target: str | None) -> Direction:
        if self._tokens:
            source = _one_of("source_language", source, self._tokens)
            token = self._tokens[_one_of("target_language", target, self._tokens)]
            return Direction(source=source, generation={self._target_argument: token})
        if self._pairs:
            return self._of_pairs(text, source, target)
        if source is not None:
            _one_of("source_language", source, list(filter(None, self._only[:1])))
        if self._marks:
            is_marked = target is None and text.startswith(tuple(self._marks.values()))
            return Direction("" if is_marked else self._marks[_one_of("target_language", target, self._marks)])
        if target is not None:
            _one_of("target_language", target, list(filter(None, self._only[1:])))
        return Direction()

    def _of_pairs(self, text: str, source: str | None, target: str | None) -> Direction:
        asked = [way for (start, end), way in self._pairs.items() if source in (None, start) and target in (None, end)]
        for way in asked:
            if way.prefix and text.startswith(way.prefix):
                return way._replace(prefix="")
        if len(asked) != 1:
            pairs = _listed([f"{start} to {end}" for start, end in self._pairs])
            raise Cause.BAD_REQUEST.error(
                f"the parameters source_language and target_language must choose one of the model's pairs: {pairs}"
            )
        return asked[0]


def _one_of(parameter: str, given: str | None, codes: Collection[str]) -> str:
    if given is not None and given in codes:
        return given
    problem = "is needed" if given is None else f"cannot be {quoted(given)}"
    alike = sorted(codes, key=lambda code: not code.startswith((given or "")[:2].lower()))
    known = f"the model has {_listed(alike)}" if codes else "the model names no languages, so leave it out"
    raise Cause.BAD_REQUEST.error(f"the parameter {parameter} {problem}; {known}")


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
