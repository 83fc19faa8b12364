"""A Hugging Face model's tokenizer. Its work on long texts releases the GIL, and is bounded by the model's length."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorpier.protocol.errors import Cause
from tensorpier_server.registry.text.control_tokens import ControlTokens
from tensorpier_server.spec.text import SECOND_SEGMENT, TextDescription

# No text of usual words has more characters for each token than this.
_CHARACTERS_A_TOKEN = 32
# A text is read up to here in any case, so that the refusal of one that is too long can give its length.
_CHARACTERS_COUNTED = 1024 * 1024
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Tokenized(NamedTuple):
    """A text's tokens, without special ones."""

    ids: list[int]
    is_whole: bool = True  # otherwise these are only those of its kept end, and more than the model takes


class Frame(NamedTuple):
    """The special tokens around one text or a pair, with each token's type id as SECOND_SEGMENT."""

    gaps: list[list[int]]  # before, between and after the texts
    segments: list[int]  # 0 or SECOND_SEGMENT, for each text

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))

    def around(self, *texts: list[int]) -> list[int]:
        ids = list(self.gaps[0])
        for text, segment, gap in zip(texts, self.segments, self.gaps[1:], strict=True):
            ids += [token | segment for token in text] if segment else text
            ids += gap
        return ids


class TextTokenizer:
    """Turns texts into token ids and back. Any thread may call it."""

    def __init__(self, description: TextDescription) -> None:
        from tokenizers import Tokenizer  # of the `transformers` extra

        self._tokenizer = Tokenizer.from_str(description.tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = description.splits_special_tokens
        spellings = description.decoding and description.decoding.control_tokens
        self.control_tokens = ControlTokens(self._tokenizer, spellings) if spellings else None
        added = self._tokenizer.get_added_tokens_decoder()
        self.special: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self._max_tokens = description.max_tokens
        self.most_characters = max(_CHARACTERS_COUNTED, _CHARACTERS_A_TOKEN * description.max_tokens)
        self.single, self.pair = self._frame(None), self._frame("a")

    def encode(
        self, texts: Sequence[str], will_truncate: bool, keep_end: bool = False, is_chat: bool = False
    ) -> list[Tokenized]:
        """Of a very long text, only the start is read, or else the end."""
        most = _CHARACTERS_A_TOKEN * self._max_tokens if will_truncate else self.most_characters
        cut = [text[-most:] if keep_end else text[:most] for text in texts]
        if is_chat and self.control_tokens is not None:
            encoded = list(map(self.control_tokens.encode, cut))
        else:
            encoded = [each.ids for each in self._tokenizer.encode_batch_fast(cut, add_special_tokens=False)]
        results = []
        for text, ids in zip(texts, encoded, strict=True):
            # Twice the length, so that the word which the cut has broken is far from those that are kept.
            if len(text) <= most or len(ids) > self._max_tokens * (1 + will_truncate):
                results.append(Tokenized(ids, len(text) <= most))
            elif most < self.most_characters:
                results += self.encode([text], False, keep_end, is_chat)
            elif len(ids) > self._max_tokens:
                results.append(Tokenized(ids, False))
            else:
                raise Cause.TOO_LARGE.error(f"a text has {len(text)} characters, and the limit is {most}")
        return results

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def bytes_of(self, token: int) -> bytes:
        """What it adds to a text, which may be part of a character."""
        once, twice = (self._tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if "\ufffd" not in twice and once.isascii():
            return str(twice[len(once) :]).encode()  # the first of a text loses its leading space
        spelling = self._tokenizer.id_to_token(token) or ""
        if match := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(match[1])
        if "\ufffd" in once and all(each in _BYTE_OF for each in spelling):
            return bytes([_BYTE_OF[each] for each in spelling])
        return str(twice[len(once) :]).encode()

    def _frame(self, second: str | None) -> Frame:
        encoded = self._tokenizer.encode("a", second)
        frame, last = Frame([[]], []), None
        for token, type_id, text in zip(encoded.ids, encoded.type_ids, encoded.sequence_ids, strict=True):
            if text is None:
                frame.gaps[-1].append(token | SECOND_SEGMENT * bool(type_id))
            elif text != last:
                frame.segments.append(SECOND_SEGMENT * bool(type_id))
                frame.gaps.append([])
                last = text
        return frame
