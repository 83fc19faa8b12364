"""A model's config as text or as JSON. Our messages hold only the fields that mean something here; others are noted."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from google.protobuf import json_format, text_format

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause
from tensorpier_server.registry.lfs import refuse_pointer

FILE_NAME = "config.pbtxt"
LARGEST_CLIENTS_BYTES = 64 * 1024
_LONGEST_REASON = 300
# protobuf can skip an unknown `name: [...]`, but not the `name [...]` that Triton's configs are full of.
# Strings and comments are matched too, to step over them.
_LIST_WITHOUT_COLON = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|#.*|\b(\w++)(?=(?:\s|#.*)*+\[)""")


class Parsed(NamedTuple):
    """A config's protobuf message, not yet checked, with the fields that it had and we do not know."""

    message: inference_pb.ModelConfig
    unknown: Sequence[str]  # as in dynamic_batching.preferred_batch_size
    origin: str  # for messages


def parse_file(path: Path) -> Parsed | None:
    if not path.exists():
        return None
    refuse_pointer(path)
    message = inference_pb.ModelConfig()
    try:
        text = path.read_text("utf-8-sig", "replace")  # Triton takes comments in any encoding
        text = _LIST_WITHOUT_COLON.sub(lambda found: found[0] + ":" * bool(found[1]), text)
        text_format.Parse(text, message, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, OSError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"{path.name} cannot be read: {_reason(failure)}") from None
    return Parsed(message, list(_unknown_in_text(text)), path.name)


def parse_json(text: str) -> Parsed:
    """A client's config. Its keys are spelled as in config.pbtxt, or in camel case."""
    if len(text) > LARGEST_CLIENTS_BYTES:
        raise Cause.TOO_LARGE.error(f"the config is {len(text)} characters; the limit is {LARGEST_CLIENTS_BYTES}")
    message, unknown = inference_pb.ModelConfig(), list[str]()
    try:
        fields = msgspec.json.decode(text.removeprefix("\ufeff"))
        if isinstance(fields, dict) and fields.keys() == {"config"}:  # as gRPC reports it
            fields = fields["config"]
        if not isinstance(fields, dict):
            raise ValueError("it is not an object")
        json_format.ParseDict(_known(fields, message.DESCRIPTOR, "", unknown), message)
    except (ValueError, msgspec.DecodeError, json_format.ParseError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"the config must be a ModelConfig in JSON, but: {_reason(failure)}") from None
    return Parsed(message, unknown, "the config")


def _reason(failure: Exception) -> str:
    """A parse error, shortened.

    protobuf repeats the whole line between the position and the reason, so the middle is cut.
    """
    text, half = str(failure), _LONGEST_REASON // 2
    if len(text) > _LONGEST_REASON:
        text = f"{text[:half]}...{text[-half:]}"
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _unknown_in_text(text: str) -> Iterator[str]:
    """The paths of the unknown fields in a config.pbtxt.

    The text is known to parse, and has a colon before each list, so a name is what precedes a colon or a brace.
    """
    tokens: Any = text_format.Tokenizer(text.split("\n"))
    enclosing: list[Any] = [inference_pb.ModelConfig.DESCRIPTOR]  # None within an unknown field
    names, previous = [""], ""
    while not tokens.AtEnd():
        token, message = tokens.token, enclosing[-1]
        if token in (":", "{", "<") and previous not in (":", "[", ","):
            names[-1] = previous
            if message is not None and previous not in message.fields_by_name:
                yield ".".join(names)
        if token in ("{", "<"):
            field = message and message.fields_by_name.get(names[-1])
            enclosing.append(field and field.message_type)
            names.append("")
        elif token in ("}", ">"):
            del enclosing[-1], names[-1]
        previous = token
        tokens.NextToken()


def _known(value: Any, message: Any, prefix: str, unknown: list[str]) -> Any:
    """The JSON value without its unknown fields, which are added to `unknown`.

    protobuf could skip those too, but would then also skip a misspelled data type.
    """
    if message is None:
        return value
    if isinstance(value, list):
        return [_known(item, message, prefix, unknown) for item in value]
    if value is None:
        return None
    if not isinstance(value, dict):
        raise ValueError(f"{prefix.removesuffix('.')} must hold objects")
    if message.GetOptions().map_entry:
        entry = message.fields_by_name["value"].message_type
        return {key: _known(item, entry, f"{prefix}value.", unknown) for key, item in value.items()}
    kept = {}
    for key, item in value.items():
        field = message.fields_by_name.get(key) or message.fields_by_camelcase_name.get(key)
        if field is None:
            unknown.append(prefix + key)
        else:
            kept[field.name] = _known(item, field.message_type, f"{prefix}{field.name}.", unknown)
    return kept
