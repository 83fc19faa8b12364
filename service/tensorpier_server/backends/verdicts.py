"""What the proof concludes, and how a rule gives up."""

from dataclasses import dataclass

from tensorpier_server.spec.description import RowVerdict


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
