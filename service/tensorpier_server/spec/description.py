"""What the worker reports of a model that it has loaded, whatever the kind of its file."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorpier_server.spec.backends import Backend
from tensorpier_server.spec.config_tensors import Links
from tensorpier_server.spec.shape_rules import ShapeRules
from tensorpier_server.spec.signature import Signature
from tensorpier_server.spec.text import TextDescription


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


class Description(NamedTuple):
    """A loaded model's signature, the result of its row proof, and its constraints on shapes."""

    signature: Signature
    rows: RowVerdict
    rows_reason: str  # the node that stopped the proof
    backend: Backend
    parameters: dict[str, str]  # what its config reports of where it runs
    shape_rules: ShapeRules | None = None  # in the model's own names and shapes
    links: Links | None = None  # where its config renames or reshapes
    loaded_bytes: int = 0  # what its weights take on the device, where that is not the size of its files
    labels: Mapping[str, Sequence[str]] = {}  # by output, the names of its classes that the model itself holds
    # Optional inputs that replace a weight. They have no rows, and a request that gives one runs alone and whole.
    overrides: frozenset[str] = frozenset()
    text: TextDescription | None = None  # of a Hugging Face model
