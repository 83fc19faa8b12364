"""What the engine and a front end's process say to each other. Only our own processes see any of it.

The messages of a usual request are MessagePack throughout. The rest carry pickles, which take any plain data.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Raw, Struct, msgpack

from tensorpier_server.api.tls import Pem
from tensorpier_server.ipc.arena import Share
from tensorpier_server.ipc.tensors import PackedTensor
from tensorpier_server.settings import Settings
from tensorpier_server.tenants.in_flight import Reserved
from tensorpier_server.tenants.request_context import RequestExtras
from tensorpier_server.tenants.tally import TallyFile

ServiceName: TypeAlias = Literal["engine", "admin", "regions"]


class _Message(Struct, array_like=True, gc=False, tag=True):
    pass


class Context(Struct, array_like=True, gc=False):
    """What the engine needs of a `RequestContext`."""

    tenant: int
    client: str
    frontend: str
    opened_at: float
    deadline: float
    timeout: float | None
    has_own_timeout: bool
    priority: int
    keep: str | None
    stacked: int
    id: str
    reserved: Reserved
    on_stream: bool
    extras: RequestExtras | None
    timeline: int  # the number of one that the engine keeps until the request has `Ended`; 0 for none


# From a front end. Each call gets exactly one final `Inferred` or `Returned`, even if it is cancelled.


class Infer(_Message):
    """A call of `Engine.infer` whose inputs all come with it. Those in shared memory are numbered from `loan`."""

    id: int
    context: Context
    tensors: list[PackedTensor]
    loan: int
    model: str
    version: str
    outputs: list[str]
    streams: bool  # the caller takes earlier responses


class Call(_Message):
    """A call of any other kind. Its pickled `arguments` refer to `context` and `tensors`."""

    id: int
    context: Context | None
    tensors: list[PackedTensor]
    loan: int
    service: ServiceName
    method: str
    arguments: bytes
    caller: tuple[int, str]  # whose turns in the engine it takes


class Cancel(_Message):
    """The caller has stopped waiting."""

    id: int


class Taken(_Message):
    """The reader has room again for so many bytes of a call's earlier responses."""

    id: int
    size: int


class Ended(_Message):
    """Requests that have ended alike, for the metrics and the log."""

    context: bytes  # pickled: the first one's caller, trace and error
    seconds: list[float]
    timeline: int  # a request that has one is reported alone


class Obeyed(_Message):
    """The front end has carried out an `Order`."""

    id: int
    error: str = ""


# From the engine


class Outcome(Struct, array_like=True, gc=False):
    """What the engine has changed in a request's context."""

    reserved_more: Reserved
    op: str


class Inferred(_Message):
    """A `Response` whose outputs come with it. Without an `outcome` it is an earlier one."""

    id: int
    outcome: Outcome | None
    tensors: list[PackedTensor]
    loan: int
    model: int  # a shared object; 0 for none
    queue_seconds: float | None
    device_seconds: float | None
    stackable: int
    weight: int  # of an earlier one: what it counts for until it is `Taken`


class Returned(_Message):
    """Any other result of a call, or its `OdlaError`."""

    id: int
    outcome: Outcome | None
    tensors: list[PackedTensor]
    loan: int
    value: bytes  # pickled


class Define(_Message):
    """Shares a lasting object, which later messages name by its number: a `ModelInfo`, a `Mapping` or a `Region`.

    The descriptor of either of the last two has been sent on the socket for descriptors.
    """

    number: int
    value: bytes  # pickled; with a descriptor, a function that makes the object from it
    has_descriptor: bool


class Order(_Message):
    """Calls a method of the front end's `Orders`."""

    id: int
    method: str
    arguments: bytes  # pickled


# From either


class Forget(_Message):
    """The shared object of this number is gone, or the front end could not open it and needs it defined anew."""

    number: int


class Release(_Message):
    """The receiver of a tensor in shared memory has finished with it."""

    loan: int


class Envelope(Struct, array_like=True, gc=False):
    """The encoded messages of one turn of the sender's event loop, which cost one system call together."""

    messages: list[Raw]


class _Opened(Struct, array_like=True, gc=False):
    messages: list[
        Infer | Call | Cancel | Taken | Ended | Obeyed | Inferred | Returned | Define | Forget | Order | Release
    ]


encode = msgpack.Encoder().encode
open_envelope = msgpack.Decoder(_Opened).decode


class Config(NamedTuple):
    """What a reload may change."""

    settings: Settings
    tenant_numbers: Mapping[str, int]
    bytes_in_flight: int
    pem: Pem | None
    is_traced: bool


class Setup(NamedTuple):
    """What a front end starts with. The descriptors are inherited."""

    config: Config
    ports: tuple[int, int]
    arena: int
    share: Share
    tallies: TallyFile
    column: int
