"""Sizes as people write them in settings."""

import re
from typing import Annotated

from pydantic import BeforeValidator, ByteSize

_SIZE = re.compile(r"(?P<number>\d*\.?\d+) *(?P<unit>[kmgtp]i?)?b?", re.IGNORECASE)


def _whole_size(written: object) -> object:
    """Requires the whole text to be a size. pydantic reads only its start, so that "80%" would be 80 bytes."""
    if type(written) in (int, float, ByteSize):
        return written
    match = _SIZE.fullmatch(str(written).strip())
    if match is None:
        raise ValueError(f"{str(written)!r} is not a number of bytes, or a size such as '256MiB'")
    return f"{match['number']}{match['unit'] or ''}b"


Bytes = Annotated[ByteSize, BeforeValidator(_whole_size)]
