"""The plain data that passes between the front ends and the engine. None of it refers to the engine's state."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from msgspec import Struct

from tensorpier.protocol.tensors import Array
from tensorpier.protocol.text import Task
from tensorpier_server.spec.signature import Signature
from tensorpier_server.spec.tensors import Tensors

# Each input's name, with its data or the id of a resident tensor.
Inputs: TypeAlias = Sequence[tuple[str, Array | str]]


class ModelRequest(Struct):
    """A request to run a model or a computation."""

    model: str
    version: str  # empty for the highest
    inputs: Inputs
    outputs: Sequence[str]  # empty for all of them


class ModelInfo(Struct, frozen=True, weakref=True):
    """What a front end needs of one version of a model, to decode its requests and encode its responses."""

    name: str
    version: str
    signature: Signature
    labels: Mapping[str, Sequence[str]]  # the names of each output's classes
    has_rows: bool  # the first axis of its inputs is a batch dimension
    batched_from_rank: float  # classification takes an output of this rank or more to have a batch dimension
    decoupled: bool = False  # it sends any number of responses, and the final one may have no outputs
    task: Task | None = None  # of a Hugging Face model


class Response(Struct):
    """The outputs of a request. A model may send several responses, of which only the last is `final`."""

    outputs: Tensors
    model: ModelInfo | None = None
    queue_seconds: float | None = None  # both are None unless something has run to its end
    device_seconds: float | None = None
    stackable: int = 0  # how many such requests a client may join into one, or 0 if it may not
    kept_as: Mapping[str, str] | None = None  # the outputs' ids, if their data stays on the server
    lease_seconds: float = 0.0
    final: bool = True
