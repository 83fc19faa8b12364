"""Reads the texts and token ids of a request, within their limits."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from tensorpier.protocol import text
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.registry.text.tokenizer import Tokenized
from tensorpier_server.spec.tensors import Tensors

_Fields = TypeVar("_Fields", bound=msgspec.Struct)

# Tokenizing this many bytes costs less than the trip to a thread.
LOOP_BYTES = 256
# A thread takes a request's texts in parts of about this size, so that its sender's other requests get turns.
_PART_BYTES, _PART_TEXTS = 64 * 1024, 256


def one_of(inputs: Tensors, names: Sequence[str], label: str) -> str:
    """Which of several optional inputs a request has."""
    if len(given := [name for name in names if name in inputs]) != 1:
        came = " and ".join(given) or "none"
        raise Cause.BAD_REQUEST.error(f"{label} takes one of the inputs {', '.join(names)}, but {came} came")
    if text.INPUT_LENGTHS in inputs and given != [text.INPUT_IDS]:
        raise Cause.BAD_REQUEST.error(f"the input {text.INPUT_LENGTHS} needs {text.INPUT_IDS}")
    return given[0]


def fields_of(given: Mapping[str, Any], kind: type[_Fields], label: str) -> _Fields:
    """A null stands for the default. Numbers and switches may be text, as some clients send all parameters."""
    present = {name: value for name, value in given.items() if value is not None}
    if unknown := present.keys() - kind.__struct_fields__:
        known = ", ".join(kind.__struct_fields__)
        raise Cause.BAD_REQUEST.error(f"{min(unknown)[:100]!r} is not supported; {label} takes {known}")
    try:
        return msgspec.convert(present, kind, strict=False)
    except msgspec.ValidationError as failure:
        raise Cause.BAD_REQUEST.error(f"a parameter is wrong: {str(failure).replace('$.', '')[:300]}") from None


def count_of(inputs: Tensors, name: str, most: int) -> int:
    """How many texts that input holds."""
    count = len(inputs.get(text.INPUT_LENGTHS, (0,))) if name == text.INPUT_IDS else len(inputs[name])
    if count > most:
        raise Cause.TOO_LARGE.error(f"the request has {count} texts, and the limit is {most}")
    return count


def in_parts(strings: Array) -> Iterator[tuple[int, list[bytes], int]]:
    """Each part's first position, its strings and their bytes."""
    part: list[bytes] = []
    start = size = 0
    for at, each in enumerate(np.asarray(strings).tolist()):
        if part and (size + len(each) > _PART_BYTES or len(part) == _PART_TEXTS):
            yield start, part, size
            start, part, size = at, [], 0
        part.append(each)
        size += len(each)
    if part:
        yield start, part, size


def decoded(string: bytes, what: str) -> str:
    try:
        return string.decode()
    except UnicodeDecodeError as failure:
        raise Cause.BAD_REQUEST.error(f"{what} is not UTF-8: {failure.reason} at byte {failure.start}") from None


def given_ids(model: TextModel, inputs: Tensors) -> list[Array]:
    """Each text's ids, as its client has tokenized it."""
    ids, vocabulary = inputs[text.INPUT_IDS], model.text.vocabulary
    lengths = inputs.get(text.INPUT_LENGTHS, np.array([len(ids)]))
    if lengths.sum(dtype=np.int64) != len(ids) or (lengths < 1).any():
        raise Cause.BAD_REQUEST.error(
            f"each text needs a token, and {text.INPUT_LENGTHS} must add up to the {len(ids)} of {text.INPUT_IDS}"
        )
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocabulary:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise foreign_ids(model, f"it has ids from 0 to {vocabulary - 1}, but {wrong} came")
    return [ids[start:end] for start, end in itertools.pairwise([0, *lengths.cumsum().tolist()])]


def foreign_ids(model: TextModel, reason: str) -> OdlaError:
    advice = "; for LangChain, that is check_embedding_ctx_length=False" * (model.task is text.Task.EMBEDDING)
    return Cause.BAD_REQUEST.error(
        f"these token ids are not those of {model.target.label}: {reason}. Send the text instead{advice}"
    )


def too_long(model: TextModel, what: str, tokens: int, parts: Sequence[Tokenized] = ()) -> OdlaError:
    over = "" if all(part.is_whole for part in parts) else "over "
    return Cause.BAD_REQUEST.error(
        f"{what} has {over}{tokens} tokens, and {model.target.label} takes at most {model.text.max_tokens}; "
        "shorten it, or set truncate to true"
    )
