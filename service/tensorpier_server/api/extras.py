"""Checks what a request to a model has beside its tensors: an id, custom parameters, and its place in a sequence."""

from collections.abc import Mapping, Sized
from typing import Any

import msgspec

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.parameters import SEQUENCE_END, SEQUENCE_ID, SEQUENCE_START, ParameterValue, is_reserved
from tensorpier_server.tenants.request_context import RequestExtras

MAX_PARAMETERS = 256
MAX_PARAMETER_BYTES = 64 * 1024  # of their names and values together
_LONGEST_SEQUENCE_ID = 256
_LONGEST_ID = 1024  # a longer one is echoed whole, and a model sees only its start
_NUMBER_BYTES = 8
_INTEGERS = range(-(2**63), 2**64)


def extras_in(parameters: Mapping[str, Any]) -> RequestExtras | None:
    """What the engine needs of all of a request's parameters, if anything."""
    custom = {name: _checked(name, value) for name, value in parameters.items() if not is_reserved(name)}
    require_small(
        sum(len(name) + (len(value) if type(value) is str else _NUMBER_BYTES) for name, value in custom.items())
    )
    sequence_id, start, end = map(parameters.get, (SEQUENCE_ID, SEQUENCE_START, SEQUENCE_END))
    return with_sequence(custom, sequence_id, start, end)


def with_sequence(
    custom: dict[str, ParameterValue], sequence_id: Any, start: object, end: object
) -> RequestExtras | None:
    if not sequence_id:
        if start or end:
            raise Cause.BAD_REQUEST.error("sequence_start and sequence_end need a sequence_id")
        return RequestExtras("", custom) if custom else None
    is_number = type(sequence_id) is int and 0 < sequence_id < _INTEGERS.stop
    if not is_number and not (type(sequence_id) is str and len(sequence_id) <= _LONGEST_SEQUENCE_ID):
        raise Cause.BAD_REQUEST.error(
            f"sequence_id must be an unsigned integer of 64 bits, or a string of up to {_LONGEST_SEQUENCE_ID} "
            f"characters, but is {quoted(str(sequence_id))}"
        )
    if not (isinstance(start, bool | None) and isinstance(end, bool | None)):
        raise Cause.BAD_REQUEST.error("sequence_start and sequence_end must be true or false")
    return RequestExtras("", custom, sequence_id, bool(start), bool(end))


def with_id(extras: RequestExtras | None, request_id: str) -> RequestExtras:
    if extras is None:
        return RequestExtras(request_id[:_LONGEST_ID])
    return msgspec.structs.replace(extras, id=request_id[:_LONGEST_ID])


def decode_parameters(texts: Mapping[str, msgspec.Raw]) -> dict[str, ParameterValue]:
    """Parameters from the JSON of each. A list or an object stays JSON text, and a null is left out."""
    require_few(texts)
    require_small(sum(len(name) + len(text) for name, text in texts.items()))
    parameters = {}
    for name, text in texts.items():
        try:
            value = bytes(text).decode() if memoryview(text)[0] in b"[{" else msgspec.json.decode(text)
        except (msgspec.DecodeError, ValueError) as failure:
            raise Cause.BAD_REQUEST.error(f"the parameter {quoted(name)} is malformed: {failure}") from None
        if value is not None:
            parameters[name] = _checked(name, value)
    return parameters


def require_few(parameters: Sized) -> None:
    if len(parameters) > MAX_PARAMETERS:
        raise Cause.TOO_LARGE.error(f"the request has {len(parameters)} parameters; the limit is {MAX_PARAMETERS}")


def require_small(size: int) -> None:
    if size > MAX_PARAMETER_BYTES:
        raise Cause.TOO_LARGE.error(
            f"the request's parameters are {size} bytes; the limit is {MAX_PARAMETER_BYTES}. Send more as an input"
        )


def _checked(name: str, value: ParameterValue) -> ParameterValue:
    if type(value) is int and value not in _INTEGERS:
        raise Cause.BAD_REQUEST.error(f"the parameter {quoted(name)} is an integer of over 64 bits")
    return value
