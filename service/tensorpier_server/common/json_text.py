"""Encodes the control plane's documents as JSON. A long list is encoded an item at a time, and then joined."""

import json
from collections.abc import Iterable, Iterator
from numbers import Integral, Real

import msgspec


def _plain(value: object) -> float:
    """msgspec refuses subclasses of the number types, such as the sizes in the settings."""
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    raise NotImplementedError(f"{type(value)} has no JSON form")


_encoder = msgspec.json.Encoder(enc_hook=_plain)


def encode(document: object) -> bytes:
    try:
        return _encoder.encode(document)
    except UnicodeEncodeError:  # a message can quote a file name, which need not be UTF-8
        return json.dumps(document, ensure_ascii=False, default=_plain).encode(errors="replace")


def encode_each(items: Iterable[object]) -> Iterator[bytes | None]:
    """Lazily. None stays as it is, since it marks a place to pause."""
    return (None if item is None else encode(item) for item in items)


def encode_list(items: Iterable[bytes]) -> bytes:
    """A JSON array of items that are JSON already."""
    return b"[%b]" % b",".join(items)
