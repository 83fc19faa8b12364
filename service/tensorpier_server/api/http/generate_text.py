"""What `generate` makes of its fields for a model that generates text, as users of Triton's vLLM backend write them."""

import msgspec
import numpy as np
from msgspec import Raw

from tensorpier.protocol import text
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.parameters import is_reserved
from tensorpier.protocol.tensors import Array
from tensorpier_server.api import extras
from tensorpier_server.api.http import bodies
from tensorpier_server.engine.messages import Inputs

# Inputs that are read here, since each may come as JSON itself or as a string of it.
JSON_INPUTS = frozenset((text.MESSAGES, text.SAMPLING_PARAMETERS, text.STREAM))
_UNSET = b"null", b"false"


def take_fields(given: dict[str, Raw]) -> dict[str, Raw]:
    """Take all but the fields that the server itself reads. As parameters, lists and objects would lose their types."""
    fields = {name: given.pop(name) for name in list(given) if name != "id" and not is_reserved(name)}
    return {name: value for name, value in fields.items() if bytes(value) != b"null"}


def tensors(prompts: list[tuple[str, Array]], fields: dict[str, Raw], can_stream: bool) -> tuple[Inputs, list[str]]:
    """The request's inputs, and the outputs that its fields call for."""
    inputs = list(prompts)
    has_several_prompts = any(array.size > 1 for name, array in prompts if name != text.INPUT_IDS)
    if text.MESSAGES in fields:
        inputs.append((text.MESSAGES, np.array([_json_in(fields.pop(text.MESSAGES))], np.object_)))
    if text.SAMPLING_PARAMETERS in fields:
        fields |= _sampling_parameters(_json_in(fields.pop(text.SAMPLING_PARAMETERS)))
    if not can_stream or text.STREAM not in fields:
        fields[text.STREAM] = Raw(b"true" if can_stream else b"false")
    outputs = [text.TEXT_OUTPUT]
    if has_several_prompts or bytes(fields.get("n", b"1")) not in (b"1", b"null"):
        outputs.append(text.INDEX)
    if bytes(fields.pop("return_finish_reason", b"null")) not in _UNSET:
        outputs.append(text.FINISH_REASON)
    if bytes(fields.get("logprobs", b"null")) not in _UNSET:
        outputs.append(text.LOGPROBS)
    return [*inputs, (text.SAMPLING_PARAMETERS, np.array([msgspec.json.encode(fields)], np.object_))], outputs


def _json_in(value: Raw) -> bytes:
    return bodies.decode(given, str).encode() if (given := bytes(value)).startswith(b'"') else given


def _sampling_parameters(given: bytes) -> dict[str, Raw]:
    extras.require_small(len(given))
    try:
        return msgspec.json.decode(given, type=dict[str, Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"sampling_parameters is not a JSON object: {failure}") from None
