"""A field that holds a text, texts, token ids or lists of them, as a model's inputs."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np
from msgspec import Raw

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier.protocol.text import INPUT_IDS, INPUT_LENGTHS, TEXT_INPUT
from tensorpier_server.api.decoding import reserve_decoded
from tensorpier_server.api.http import json_tensors, json_text
from tensorpier_server.api.http.openai.errors import bad_field
from tensorpier_server.api.http.openai.fields import decode_field
from tensorpier_server.api.staging import on_heap
from tensorpier_server.engine.messages import Inputs
from tensorpier_server.spec.tensors import string_array
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.turns import next_turn

# These bound the steps in which lists of ids are found and joined.
MOST_ID_LISTS = 16384
MOST_ID_LIST_BYTES = 8 * 1024 * 1024
_START = re.compile(rb'\s{0,256}(?:(?P<text>")|\[\s{0,256}(?:(?P<texts>")|(?P<ids>[-0-9])|(?P<lists>\[)))')
_TEXTS = str | list[str]


async def text_inputs(name: str, field: Raw, context: RequestContext, max_request: int) -> Inputs:
    text = memoryview(field)
    if (start := _START.match(text)) is None:
        raise bad_field(name, f"the field {name!r} must be a text, or a list of one or more texts or token ids")
    is_text = start.lastgroup in ("text", "texts")
    if is_text and len(text) <= json_text.PIECE_BYTES:
        texts = decode_field(name, text, _TEXTS)
        return [
            (TEXT_INPUT, string_array([texts.encode()] if isinstance(texts, str) else list(map(str.encode, texts))))
        ]

    async def flat(element: ElementType, values: memoryview) -> Array:
        nesting = await json_tensors.nesting_of(values)
        if len(nesting.sizes) > 1:
            raise bad_field(name, f"the field {name!r} has a list where a text or a token id is due")
        reserve = partial(reserve_decoded, context, max_request=max_request)
        return await json_tensors.decode(f"the field {name!r}", element, [nesting.total], values, on_heap, reserve)

    if is_text:
        return [(TEXT_INPUT, await flat(ElementType.BYTES, text))]
    if start.lastgroup == "ids":
        return [(INPUT_IDS, await flat(ElementType.INT32, text))]
    rows: list[Array] = []
    for count, row in enumerate(_id_lists(name, text), 1):
        if count > MOST_ID_LISTS:
            raise Cause.TOO_LARGE.error(f"the field {name!r} has over {MOST_ID_LISTS} lists of token ids")
        rows.append(await flat(ElementType.INT32, row))
        await next_turn()
    return [(INPUT_IDS, np.concatenate(rows)), (INPUT_LENGTHS, np.array(list(map(len, rows)), np.int32))]


def _id_lists(name: str, text: memoryview) -> Iterator[memoryview]:
    """The JSON of each inner list. They may differ in length, so they cannot be read as one tensor."""
    if len(text) > MOST_ID_LIST_BYTES:
        raise Cause.TOO_LARGE.error(f"the field {name!r} has over {MOST_ID_LIST_BYTES} bytes of lists of token ids")
    whole = bytes(text).strip()
    start, separator = 1, b""
    while (opening := whole.find(b"[", start)) >= 0 and whole[start:opening].strip() == separator:
        if not (end := whole.find(b"]", opening) + 1):
            break
        yield memoryview(whole)[opening:end]
        start, separator = end, b","
    if whole[start:].strip() != b"]":
        raise bad_field(name, f"the field {name!r} starts with a list of token ids, so it must hold only such lists")
