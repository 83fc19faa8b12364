"""The document behind the server's page and `tensorpier top`."""

from typing_extensions import TypedDict

from tensorpier.protocol.documents import DeviceInUse, ModelState, TenantUsage


class Percentiles(TypedDict):
    """Latencies in seconds, over the last minute or the latest 512 requests, whichever is less."""

    p50: float
    p90: float
    p99: float


class CallerActivity(TypedDict):
    """A tenant or, where `client` is not empty, one caller without a key.

    `share` is its part of all the devices' time, from 0 to 1. Like the rates, it covers about the last 10 seconds.
    `history` has the share in each step, the oldest first. Both include the requests that are still `running`.
    `latency` counts only successes.
    """

    tenant: str
    client: str
    share: float
    history: list[float]
    queued: int
    running: int
    requests_per_second: float
    failures_per_second: float
    latency: Percentiles | None
    queue_wait: Percentiles | None


class Refusals(TypedDict):
    """Requests of no known caller: their key was missing or wrong, or they were garbled. `total` is since the start."""

    total: int
    per_second: float


class TargetActivity(TypedDict):
    """A model or an op that has been called. The counts run from the server's start."""

    name: str
    requests: int
    failures: int
    device_seconds: float
    latency: Percentiles | None


class ModelInMemory(ModelState):
    """A model, and the memory that it takes: 0 while it is not loaded."""

    memory_bytes: int


class Fault(TypedDict):
    """A recent fault. `time` is in epoch seconds, and `request_id` is empty unless one request was the cause."""

    time: float
    kind: str
    message: str
    request_id: str


class Overview(TypedDict):
    """All of the server if `sees_all`, and otherwise what concerns the tenant `viewer`. `time` is in epoch seconds."""

    version: str
    ready: bool
    reason: str
    time: float
    uptime_seconds: float
    viewer: str
    sees_all: bool
    has_keys: bool
    queued: int
    step_seconds: float
    devices: list[DeviceInUse]
    tenants: list[TenantUsage]
    callers: list[CallerActivity]
    refusals: Refusals | None  # only if `sees_all`
    targets: list[TargetActivity]
    models: list[ModelInMemory]
    faults: list[Fault]
