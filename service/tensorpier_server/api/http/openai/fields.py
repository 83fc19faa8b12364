"""Reads the fields of a request's JSON, and refuses by name those that ask for what the server lacks."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.parameters import ParameterValue
from tensorpier_server.api import extras, rules
from tensorpier_server.api.http import bodies, json_text
from tensorpier_server.api.http.exchange import Request
from tensorpier_server.api.http.openai.errors import bad_field

# Fields that cannot change an answer.
NO_EFFECT = frozenset(
    (
        "user",
        "metadata",
        "safety_identifier",
        "service_tier",
        "parallel_tool_calls",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )
)
_LONGEST_NEUTRAL_BYTES = 64
_SHORT_BULK_BYTES = 256
_NULL = Raw(b"null")


class Fields:
    """The JSON of each field that has not been taken yet. A null counts as absent."""

    __slots__ = ("nulls", "texts")

    def __init__(self, texts: Mapping[str, Raw]) -> None:
        self.texts: dict[str, Raw] = {}
        self.nulls: list[str] = []
        for name, text in texts.items():
            if text == _NULL:
                self.nulls.append(name)
            elif name not in NO_EFFECT:
                self.texts[name] = text

    def take(self, name: str, kind: Any) -> Any:
        """The field's value as this type, or None."""
        if (text := self.texts.pop(name, None)) is None:
            return None
        return decode_field(name, text, kind)

    def require(self, name: str, kind: Any) -> Any:
        return decode_field(name, self.require_text(name), kind)

    def require_text(self, name: str) -> Raw:
        if (text := self.texts.pop(name, None)) is None:
            raise missing(name)
        return text

    def take_parameters(self, kinds: Mapping[str, type]) -> dict[str, ParameterValue]:
        """Those of these fields that are there, for the engine to read."""
        texts = {name: self.texts[name] for name in kinds if name in self.texts}
        if not texts:
            return {}
        for name in texts:
            self.take(name, kinds[name])
        return extras.decode_parameters(texts)

    def refuse_unless_neutral(self, neutral: Mapping[str, tuple[object, ...]]) -> None:
        """Take fields that the server lacks. Clients send many of them with a value that asks for nothing."""
        for name in neutral.keys() & self.texts.keys():
            if len(self.texts[name]) > _LONGEST_NEUTRAL_BYTES or self.take(name, Any) not in neutral[name]:
                raise not_offered(name, *neutral[name])

    def refuse_the_rest(self) -> None:
        for name in self.texts:
            raise unknown(name)


async def read_fields(request: Request, bulk: str = "") -> tuple[str, Fields]:
    """A request's model, and its other fields. The field `bulk` may be of any size, and its JSON may be unchecked."""
    if len(body := request.body) <= bodies.PARSED_AT_ONCE_BYTES:
        texts = bodies.decode(body, dict[str, Raw])
    else:
        outline = json_text.Outline(lambda path: path == [bulk], _never, _never, quotes_numbers=False)
        await outline.read(memoryview(body))
        texts = bodies.decode(outline.text, dict[str, Raw])
        if len(outline.bulk) > 1:
            raise bad_field(bulk, f"the request has the field {bulk!r} twice")
        for text in outline.bulk:
            texts[bulk] = Raw(bytes(text).strip() if len(text) <= _SHORT_BULK_BYTES else text)
    if len(texts) > extras.MAX_PARAMETERS:
        raise Cause.TOO_LARGE.error(f"the request has {len(texts)} fields; the limit is {extras.MAX_PARAMETERS}")
    fields = Fields(texts)
    request.context.model = model = fields.require("model", str)
    if priority := fields.take("priority", int):
        rules.set_schedule(request.context, 0, min(priority, 2**63 - 1))
    return model, fields


def decode_field(name: str, text: Raw | memoryview | bytes, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as failure:
        raise bad_field(name, f"the field {name!r} is malformed: {str(failure)[:300]}") from None
    except RecursionError:
        raise json_text.too_deep() from None


def missing(name: str) -> OdlaError:
    return bad_field(name, f"the request lacks the field {name!r}")


def unknown(name: str) -> OdlaError:
    return bad_field(name[:100], f"the field {quoted(name)} is unknown")


def not_offered(name: str, *neutral: object) -> OdlaError:
    choices = "".join(f", or send {msgspec.json.encode(value).decode()}" for value in neutral[:1])
    return bad_field(name, f"the field {name!r} is not supported; leave it out{choices}")


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def _never(path: json_text.Path) -> bool:
    return False
