"""What the proof concludes, and how a rule gives up."""

import enum
from dataclasses import dataclass


class RowVerdict(enum.Enum):
    """Whether a model treats each row of its inputs on its own, so that it can be batched."""

    INDEPENDENT = "independent"
    """Requests that agree beyond axis 0 may be concatenated along it, and the outputs split the same way.

    This covers requests whose inputs all have the same number of rows, and none of which is empty.
    """
    UNKNOWN = "unknown"
    """The proof could not follow the rows."""
    MIXED = "mixed"
    """The rows were followed to a place that combines, reorders or drops them."""


@dataclass(frozen=True)
class RowProof:
    """A verdict on a model's rows."""

    verdict: RowVerdict
    reason: str = ""
    """Why the rows are not proved independent: one short line that names the node, input or output."""
    equal_axes: tuple[tuple[tuple[str, int], ...], ...] = ()
    """Groups of (input, axis). The proof covers only requests in which the axes of each group have one size."""


class Unproved(Exception):
    """A node may not keep rows apart. The message continues a sentence whose subject is the node."""


class Mixes(Unproved):
    """A node certainly does not keep rows apart."""
