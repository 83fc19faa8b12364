"""A request's parameters: flat values by name, of which the server reads some and gives the rest to the model."""

from typing import TypeAlias

ParameterValue: TypeAlias = str | int | float | bool

SEQUENCE_ID, SEQUENCE_START, SEQUENCE_END = SEQUENCE = "sequence_id", "sequence_start", "sequence_end"
_RESERVED = frozenset(("timeout", "priority", "keep", "stacked", "binary_data_output", *SEQUENCE))


def is_reserved(name: str) -> bool:
    return name in _RESERVED or name.startswith("triton_")
