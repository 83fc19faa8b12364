"""The rows of a generator's responses, as the choices of a chat or of a plain completion."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from typing import Literal, TypeAlias

import msgspec
from msgspec import Raw, Struct

from tensorpier.protocol import text
from tensorpier_server.api.http.openai.documents import (
    ChatChoice,
    ChatChunkChoice,
    ChatLogprobs,
    ChatMessage,
    Delta,
    TextChoice,
    TextLogprobs,
)
from tensorpier_server.spec.tensors import Tensors

# A choice's index, its new text, why it has ended if it has, and its tokens' log probabilities as JSON if asked for.
Row: TypeAlias = tuple[int, bytes, bytes, bytes]
_ObjectName: TypeAlias = Literal["chat.completion", "chat.completion.chunk", "text_completion"]

_NO_TOKENS = b"", b"[]"
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8


def rows_of(outputs: Tensors) -> Iterator[Row]:
    logprobs = outputs[text.LOGPROBS].tolist() if text.LOGPROBS in outputs else repeat(b"")
    indexes, pieces, reasons = outputs[text.INDEX], outputs[text.TEXT_OUTPUT], outputs[text.FINISH_REASON]
    return zip(indexes.tolist(), pieces.tolist(), reasons.tolist(), logprobs, strict=False)


class Choices(ABC):
    """Writes one request's choices in its route's shape."""

    id_prefix: str
    whole_object: _ObjectName
    chunk_object: _ObjectName

    @abstractmethod
    def whole(self, row: Row) -> Struct: ...

    @abstractmethod
    def chunks(self, row: Row) -> list[Struct]:
        """The choice of each chunk that a row of a stream makes."""


class ChatChoices(Choices):
    """In a stream, each choice sends its role first, then its text, and then its reason."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self) -> None:
        self._begun = 0

    def whole(self, row: Row) -> Struct:
        index, content, reason, logprobs = row
        reported = ChatLogprobs(Raw(logprobs)) if logprobs else None
        return ChatChoice(index, ChatMessage(content.decode()), reported, reason.decode())

    def chunks(self, row: Row) -> list[Struct]:
        index, content, reason, logprobs = row
        chunks: list[Struct] = []
        while self._begun <= index:  # OpenAI's client fails unless the choices begin in order
            chunks.append(ChatChunkChoice(self._begun, Delta("", "assistant")))
            self._begun += 1
        if logprobs not in _NO_TOKENS:
            chunks.append(ChatChunkChoice(index, Delta(content.decode()), ChatLogprobs(Raw(logprobs))))
        elif content:
            chunks.append(ChatChunkChoice(index, Delta(content.decode())))
        if reason:
            chunks.append(ChatChunkChoice(index, Delta(), None, reason.decode()))
        return chunks


class _Likely(Struct, gc=False):
    token: str
    logprob: float | None


class _Token(_Likely, gc=False):
    top_logprobs: list[_Likely]
    encoded: list[int] | None = msgspec.field(default=None, name="bytes")


_TOKENS = msgspec.json.Decoder(list[_Token])


class TextChoices(Choices):
    """A plain completion has one shape, whole or streamed."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self) -> None:
        self._characters: Counter[int] = Counter()  # of each choice's tokens so far

    def whole(self, row: Row) -> Struct:
        index, content, reason, logprobs = row
        reported = self._logprobs(index, _TOKENS.decode(logprobs)) if logprobs else None
        return TextChoice(index, content.decode(), reported, reason.decode() or None)

    def chunks(self, row: Row) -> list[Struct]:
        _, content, reason, logprobs = row
        return [self.whole(row)] if content or reason or logprobs not in _NO_TOKENS else []

    def _logprobs(self, index: int, tokens: list[_Token]) -> TextLogprobs:
        reported = TextLogprobs([], [], [], [])
        for token in tokens:
            reported.tokens.append(token.token)
            reported.token_logprobs.append(token.logprob)
            reported.top_logprobs.append({each.token: each.logprob for each in (*token.top_logprobs, token)})
            reported.text_offset.append(self._characters[index])
            self._characters[index] += len(bytes(token.encoded or ()).translate(None, _CONTINUATION_BYTES))
        return reported
