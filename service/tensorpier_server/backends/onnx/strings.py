"""BYTES tensors hold any bytes, and ONNX Runtime takes only text. Given bytes, it would silently use their repr.

A byte that is not part of valid UTF-8 passes through a model as a character of the last private-use block.
"""

import numpy as np

from tensorpier.protocol.tensors import Array

_HIGH_BYTES = range(0x80, 0x100)
_ESCAPED, _PRIVATE = 0xDC00, 0x10FF00  # where Python's surrogateescape puts a byte, and where we do

_FROM_MODEL = {_PRIVATE + byte: _ESCAPED + byte for byte in _HIGH_BYTES}
_TO_MODEL = {
    **{_ESCAPED + byte: chr(_PRIVATE + byte) for byte in _HIGH_BYTES},
    # A real character of that block goes as its four bytes, so that it too comes back unchanged.
    **{point: "".join(chr(_PRIVATE + byte) for byte in chr(point).encode()) for point in _FROM_MODEL},
}


def to_text(array: Array) -> Array:
    texts = (string.decode(errors="surrogateescape").translate(_TO_MODEL) for string in array.flat)
    return np.fromiter(texts, np.object_, array.size).reshape(array.shape)


def to_bytes(array: Array) -> Array:
    """An array of numbers is returned as it is."""
    if not array.dtype.hasobject:
        return array
    strings = (text.translate(_FROM_MODEL).encode(errors="surrogateescape") for text in array.flat)
    return np.fromiter(strings, np.object_, array.size).reshape(array.shape)
