"""What a run returns: a dict or a list that also names its request, and says where the time went."""

from typing import TypeVar

_Value = TypeVar("_Value")


class _Timed:
    request_id: str | None = None
    """What the server's log and traces call the request."""
    queue_seconds = 0.0
    """How long the request waited for the device."""
    device_seconds = 0.0
    """The device time that it was charged."""


class OutputList(list[_Value], _Timed):
    """An op's outputs, in order."""


class Outputs(dict[str, _Value], _Timed):
    """A model's outputs, by name."""

    _stackable = 0  # how many requests like it the server takes as one

    def in_order(self) -> OutputList[_Value]:
        ordered = OutputList(self.values())
        ordered.queue_seconds, ordered.device_seconds = self.queue_seconds, self.device_seconds
        ordered.request_id = self.request_id
        return ordered
