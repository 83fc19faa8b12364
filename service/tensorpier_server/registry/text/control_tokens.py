"""transformers' `sanitize_control_tokens`: a control token that is spelled out in a chat's message stays plain text."""

import re
from collections.abc import Collection
from typing import Any

from tensorpier.protocol.errors import Cause, quoted

# Unicode keeps these two for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"


class ControlTokens:
    """Marks those in a client's texts before the template adds its own, and tokenizes the chat that results."""

    def __init__(self, tokenizer: Any, spellings: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._plain = type(tokenizer)(tokenizer.model)  # without added tokens
        self._plain.normalizer, self._plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        any_of_them = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        self._spelled = re.compile(any_of_them)
        # A template may cut a text at a token, and so leave a lone mark.
        self._marked = re.compile(f"{_OPEN}({any_of_them}){_CLOSE}|[{_OPEN}{_CLOSE}]")

    def mark(self, text: str) -> str:
        return self._spelled.sub(f"{_OPEN}\\g<0>{_CLOSE}", text.replace(_OPEN, "").replace(_CLOSE, ""))

    def encode(self, chat: str) -> list[int]:
        first, *rest = self._marked.split(chat)
        spelled, between = rest[::2], rest[1::2]
        as_text, usual = _continuations(self._plain, spelled), _continuations(self._tokenizer, between)
        for spelling, own in as_text.items():
            if self._tokenizer.token_to_id(spelling) in own:
                raise Cause.BAD_REQUEST.error(f"the chat has {quoted(spelling)}, which the model cannot read as text")
        (ids,) = _encode(self._tokenizer, [first])
        for spelling, text in zip(spelled, between, strict=True):
            ids += as_text.get(spelling, []) + usual.get(text, [])
        return ids


def _continuations(tokenizer: Any, pieces: list[str]) -> dict[str, list[int]]:
    """Each piece is read after a line break, as SentencePiece would put a space before the start of a text."""
    distinct = list(filter(None, set(pieces)))
    start, *longer = _encode(tokenizer, ["\n" + piece for piece in ("", *distinct)])
    return {
        piece: ids[len(start) :] if ids[: len(start)] == start else _encode(tokenizer, [piece])[0]
        for piece, ids in zip(distinct, longer, strict=True)
    }


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
