"""What the proof concludes, and how a rule gives up."""

import enum
from dataclasses import dataclass


class RowVerdict(enum.Enum):
    INDEPENDENT = "independent"
    """Requests that agree beyond axis 0 may be concatenated along it, and the outputs split the same way."""
    UNKNOWN = "unknown"
    """The proof could not follow the rows."""
    MIXED = "mixed"
    """The rows were followed to a place that combines, reorders or drops them."""


@dataclass(frozen=True)
class RowProof:
    verdict: RowVerdict
    reason: str = ""


class Unproved(Exception):
    """A node may not keep rows apart. The message continues a sentence whose subject is the node."""


class Mixes(Unproved):
    """A node certainly does not keep rows apart."""
