"""Outputs whose bytes follow the message that describes them."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorpier._calls import ConnectionLostError, read_output
from tensorpier._results import Outputs
from tensorpier.protocol import tensors
from tensorpier.protocol.detached import Filler
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Buffer

# An output's name, datatype, shape and size in bytes.
Announced: TypeAlias = tuple[str, str, Sequence[int], int]


class ArrivingOutputs:
    """Adds an array to `outputs` for each one that is announced, and fills them in turn with the bytes that come."""

    def __init__(self, outputs: Outputs[Any], announced: Iterable[Announced]) -> None:
        self._outputs = outputs
        self._strings: list[tuple[str, str, Sequence[int], memoryview]] = []
        rooms = []
        for name, datatype, shape, size in announced:
            if (element := ElementType.named(datatype)) is ElementType.BYTES:
                outputs[name] = None
                rooms.append(np.empty(size, np.uint8).data)
                self._strings.append((name, datatype, shape, rooms[-1]))
            else:
                tensors.require_size(f"output {name!r}", element, shape, size)
                array = outputs[name] = np.empty(shape, element.dtype)
                rooms.append(tensors.to_raw(array))
        self.filler = Filler(rooms)

    def add(self, data: Buffer) -> None:
        if len(data) > self.filler.missing:
            raise Cause.INTERNAL.error("the reply is longer than its outputs")
        self.filler.add(data)

    def outputs(self) -> Outputs[Any]:
        if missing := self.filler.missing:
            raise ConnectionLostError(Cause.UNAVAILABLE, f"the reply ended {missing} bytes short of its outputs")
        for name, datatype, shape, raw in self._strings:
            self._outputs[name] = read_output(name, datatype, shape, raw)
        return self._outputs
