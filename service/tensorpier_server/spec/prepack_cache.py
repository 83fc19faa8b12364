"""What ops work out from a resident tensor and keep beside it, such as the transforms of a convolution's weights."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Prepacked(NamedTuple):
    """One such form of a tensor, and its bytes."""

    value: Any
    size: int


@dataclass(slots=True)
class PrepackCache:
    """The prepacked forms that one run may read and add to, by the name of the resident input.

    What the run adds is shared only once the run is over, as the device may be working on it until then.
    """

    known: Mapping[str, Mapping[Hashable, Prepacked]] = field(default_factory=dict)
    room: int = 0  # the bytes that their owner may still keep
    added: dict[tuple[str, Hashable], Prepacked] = field(default_factory=dict)

    def would_keep(self, name: str, form: Hashable, size: int) -> bool:
        return self._find(name, form) is not None or (name in self.known and size <= self.room)

    def get(self, name: str, form: Hashable, size: int, build: Callable[[], T]) -> T:
        found = self._find(name, form)
        if found is None:
            found = Prepacked(build(), size)
            if self.would_keep(name, form, size):
                self.added[name, form] = found
                self.room -= size
        value: T = found.value
        return value

    def _find(self, name: str, form: Hashable) -> Prepacked | None:
        return self.known.get(name, {}).get(form) or self.added.get((name, form))
