"""What the engine and an instance of a Python model say to each other, as pickles.

An instance may run on another Python, from 3.8 on, so this imports only the standard library. Its main thread reads
`Load`, `WarmUp`, `Execute` and `Finalize` from one socket. The rest come on a second, to be heard during a run.
"""

from __future__ import annotations

from typing import Any, NamedTuple

SEQUENCE_START, SEQUENCE_END = 1, 2
# The id of a request whose responses nobody wants: a warm-up sample, or the filler of an empty sequence slot.
UNHEARD = -1
# What Triton's JSON of a config has for each tensor, unless the config says otherwise.
_TENSOR_DEFAULTS: dict[str, Any] = {"is_shape_tensor": False, "is_non_linear_format_io": False}
INPUT_DEFAULTS = {**_TENSOR_DEFAULTS, "format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False}
OUTPUT_DEFAULTS = {**_TENSOR_DEFAULTS, "label_filename": ""}


class Packed(NamedTuple):
    """A `PackedTensor`, without msgspec."""

    name: str
    dtype: int
    shape: tuple[int, ...]
    data: bytes = b""
    place: tuple[int, int, int] | None = None
    strings: list[bytes] | None = None
    laid_out: list[Packed] | None = None


class Failure(NamedTuple):
    """An error, with the name of its `Cause`."""

    cause: str
    message: str


class Extras(NamedTuple):
    """What a request has beside its tensors."""

    id: str = ""
    parameters: dict[str, Any] | None = None
    sequence_id: int | str = 0
    flags: int = 0
    timeout_microseconds: int = 0


class Request(NamedTuple):
    """One member of a batch."""

    id: int
    inputs: list[Packed]
    outputs: tuple[str, ...]  # empty for whatever the model returns
    extras: Extras | None = None


# To the instance


class Load(NamedTuple):
    """Import the file and set up its model. The answer is `Ready` or a `Failure`."""

    file: str
    args: dict[str, str]  # of `initialize`
    dtypes: list[str]  # numpy's names, by `Packed.dtype`
    shared_bytes: int  # a tensor of this size or more crosses in shared memory
    max_result_bytes: int


class WarmUp(NamedTuple):
    """Run a request some times. The answer is `Ready` or a `Failure`."""

    request: Request
    runs: int


class Execute(NamedTuple):
    """Run a batch, after those that came before it. The answer is `Executed`."""

    requests: list[Request]
    released: list[int]  # as in `Release`


class Finalize(NamedTuple):
    """Let the model clean up, and exit."""


class Release(NamedTuple):
    """The engine is done with the tensors at these offsets of the instance's file."""

    offsets: list[int]


class Cancel(NamedTuple):
    """Nobody waits for this request any longer."""

    request: int


class Proceed(NamedTuple):
    """The answer to a `Respond` that `waits`."""

    request: int


class CallReply(NamedTuple):
    """The answer to a `Call` that is not streamed, to a `Next`, or to an `IsReady`, which fails if it is not."""

    call: int
    outputs: list[Packed]
    failure: Failure | None
    final: bool


# From the instance


class Ready(NamedTuple):
    """The model is set up."""

    config: dict[str, Any] | None = None  # if the model has completed it
    device_bytes: int = 0  # what torch holds on a GPU


class Respond(NamedTuple):
    """One response. A failure is always final."""

    request: int
    outputs: list[Packed]
    failure: Failure | None = None
    final: bool = True
    waits: bool = False  # its sender goes on only after a `Proceed`
    on_own_thread: bool = False  # which its batch has started, so that no other request waits with it


class Executed(NamedTuple):
    """A batch's `execute` has returned these responses, or has raised. Requests without one stay open."""

    responses: list[Respond]
    raised: Failure | None
    timing: tuple[float, float, float]


class Call(NamedTuple):
    """A request for another model, on behalf of these requests, or of any that are open if none is named."""

    call: int
    on_behalf_of: tuple[int, ...]
    model: str
    version: str
    inputs: list[Packed]
    outputs: list[str]
    extras: Extras
    streamed: bool  # each response is fetched with a `Next`


class IsReady(NamedTuple):
    """Asks whether a model can serve."""

    call: int
    on_behalf_of: tuple[int, ...]
    model: str
    version: str


class Next(NamedTuple):
    """Asks for a streamed call's next response."""

    call: int


class Drop(NamedTuple):
    """The instance wants no more of a call, and has copied all that it got."""

    call: int


class Log(NamedTuple):
    """A line for the server's log."""

    level: int
    text: str
