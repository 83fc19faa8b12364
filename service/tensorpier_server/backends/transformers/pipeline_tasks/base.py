"""What the runner asks of each task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from tensorpier.protocol.errors import Cause, OdlaError

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


class Parameters(Struct, frozen=True):
    """A task's request parameters, as the fields of a subclass."""


_Parameters = TypeVar("_Parameters", bound=Parameters)


class Row(NamedTuple):
    """One file or text of a request."""

    content: bytes
    input: str

    def refusal(self, problem: str, cause: Cause = Cause.BAD_REQUEST) -> OdlaError:
        """It names no position, as the rows may be a chunk of their request."""
        return cause.error(f"an element of input {self.input!r} {problem}")


class Pipeline(Protocol[_Parameters]):
    """A model with the steps before and after it. Both lanes may call `answer` at once.

    Those of transformers are used by their steps, `preprocess`, `forward` and `postprocess`, and are never called: a
    call takes text for a URL or a path, pads a batch whether or not that changes its answers, and truncates.
    """

    model: Any
    parameters: type[_Parameters]
    reported: Mapping[str, str]  # its limits, for the model's config

    def answer(self, rows: Sequence[Row], parameters: _Parameters) -> Sequence[object]:
        """For each row, a text or what is to be sent as JSON."""


def in_groups(
    items: Sequence[_Item],
    key: Callable[[_Item], Any],
    fits: Callable[[list[_Item], _Item], bool],
    run: Callable[[list[_Item]], Sequence[_Answer]],
) -> list[_Answer]:
    """Sorts the items by `key`, runs neighbours together while the next `fits`, and returns the answers in order."""
    order = sorted(range(len(items)), key=lambda position: key(items[position]))
    groups: list[list[_Item]] = []
    for position in order:
        if not groups or not fits(groups[-1], items[position]):
            groups.append([])
        groups[-1].append(items[position])
    answers = dict(zip(order, (answer for group in groups for answer in run(group)), strict=True))
    return [answers[position] for position in range(len(items))]
