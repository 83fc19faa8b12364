"""The JSON documents that describe a server, its models and its ops. The SDK returns them as they are."""

from typing import Any, NotRequired

# pydantic reads only this TypedDict before Python 3.12.
from typing_extensions import TypedDict


class ErrorBody(TypedDict):
    """The JSON of a failed HTTP call."""

    error: str
    odla_status: str
    odla_code: int
    infini_status: str


class DeviceInUse(TypedDict):
    """One of a server's workers. The `host` runs the bmcpu and user ops beside devices of the torch backend.

    `memory_used` and `device_seconds` are None for all but admins.
    """

    name: str
    host: bool
    ready: bool
    threads: int
    memory_budget: int
    memory_used: int | None
    device_seconds: float | None
    worker_restarts: int


class DevicePresent(TypedDict):
    """A device of the machine. `name` is what `--device` takes, and `type` and `number` are InfiniCore's.

    `torch_device` is empty without torch.
    """

    name: str
    type: str
    number: int
    model: str
    memory_bytes: int
    torch_device: str


class DeviceAbsent(TypedDict):
    """A type of device that the machine lacks, and why."""

    type: str
    number: int
    reason: str


class CpuCache(TypedDict):
    """One cache of the CPU. `threads` is how many share it."""

    level: int
    size: int
    associativity: int
    threads: int
    inclusive: bool


class CpuBlocking(TypedDict):
    """The bytes that a kernel counts on at each level of cache."""

    l1: int
    l2: int
    l3: int
    l4: int


class CpuDetails(TypedDict):
    """The host's CPU. `simd_width` counts float32 lanes, and `kernels` says what computes each device op."""

    threads: int
    instruction_sets: list[str]
    simd_width: int
    caches: list[CpuCache]
    caches_assumed: bool
    blocking: CpuBlocking
    kernels: dict[str, str]


class Inventory(TypedDict):
    """What a machine has. `torch_version` is empty without a torch that imports."""

    devices: list[DevicePresent]
    absent: list[DeviceAbsent]
    torch_version: str
    cpu: CpuDetails


class ServerDevices(Inventory):
    """A server's inventory, and the devices that it uses."""

    in_use: list[DeviceInUse]


class ServerStatus(TypedDict):
    """Whether a server is ready, and if not the `reason`."""

    version: str
    ready: bool
    reason: str
    device: str
    worker_restarts: int
    queued: int


class TenantUsage(TypedDict):
    """What a tenant has used, and what it holds now. `memory_quota` is None where there is none."""

    tenant: str
    weight: float
    requests: int
    failures: int
    device_seconds: float
    queue_seconds: float
    prompt_tokens: int
    generated_tokens: int
    queued: int
    memory_bytes: int
    memory_quota: int | None
    tensors: int
    uploads: list[str]
    quarantined: list[str]


class ModelUsage(TypedDict):
    """What a tenant has used of one target. `kind` is model, upload, op or other."""

    model: str
    kind: str
    requests: int
    failures: int
    device_seconds: float
    queue_seconds: float
    prompt_tokens: int
    generated_tokens: int


class UsageReport(TenantUsage):
    """A tenant's usage from `since` to `until`, which are in ISO 8601 or None, in all and by model.

    An end is earlier than was asked if the history is too coarse to be divided there.
    """

    since: str | None
    until: str | None
    models: list[ModelUsage]


class LocalOffer(TypedDict):
    """A ticket for one connection to the server's Unix socket. All is empty if the caller is not on its host."""

    socket: str
    ticket: str
    proof: str


class Renewal(TypedDict):
    """The reply to a renewal of leases. `gone` lists the ids that the caller no longer has."""

    lease_seconds: float
    gone: list[str]


class UploadTicket(TypedDict):
    """An upload's id, and a chunk size that the server takes."""

    id: str
    chunk_bytes: int


class TensorMetadata(TypedDict):
    """A model's input or output. -1 is a free dimension."""

    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(TypedDict):
    """A model's versions, inputs and outputs."""

    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class CreatedComputation(TypedDict):
    """A new computation, which lasts for `lease_seconds` unless it is used or renewed.

    `changed` lists the values that its ops write to.
    """

    id: str
    lease_seconds: float
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    changed: list[str]


PINNED = "pinned"


class ModelState(TypedDict):
    """One version of a model. `state` is READY or UNAVAILABLE. `reason` says why it is not loaded, or is `PINNED`."""

    name: str
    version: str
    state: str
    reason: str


class OpTensor(TypedDict):
    """An input or output of an op. The op writes to an input that is `modified`."""

    name: str
    summary: str
    optional: bool
    accepts: NotRequired[str]
    repeated: NotRequired[bool]
    modified: NotRequired[bool]


class OpParam(TypedDict):
    """A param of an op. `offset` is its place in the op's C struct; an extra param has none."""

    name: str
    summary: str
    type: str
    required: bool
    default: NotRequired[Any]
    minimum: NotRequired[int | float]
    maximum: NotRequired[int | float]
    choices: NotRequired[dict[str, int]]
    offset: NotRequired[int]


class OpSchema(TypedDict):
    """An op's inputs, outputs and params."""

    name: str
    number: NotRequired[int]
    sub_op: NotRequired[int]  # of a user op, under op 3
    summary: str
    inputs: list[OpTensor]
    outputs: list[OpTensor]
    params: list[OpParam]
    struct_size: NotRequired[int]
