"""Plain counters, which cost a request little. They are put into Prometheus's format only when someone asks."""

import enum
import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.telemetry.activity import Latencies

SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


class Histogram:
    """Counts of values by bucket. Each of `bounds` is a bucket's upper limit, and one more takes the rest."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def __bool__(self) -> bool:
        return any(self.counts)

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    def add_each(self, values: Iterable[float]) -> None:
        for value in values:
            self.counts[bisect_left(self.bounds, value)] += 1
            self.total += value

    def merge(self, other: "Histogram") -> None:
        self.counts = list(map(operator.add, self.counts, other.counts))
        self.total += other.total


class Kind(enum.StrEnum):
    """Tells targets of one name apart."""

    MODEL = enum.auto()  # the operator's
    UPLOAD = enum.auto()
    OP = enum.auto()
    OTHER = enum.auto()  # a name of ours, such as "(unknown)"


class Series:
    """The counters of one tenant's use of one target, which is called `name`."""

    __slots__ = (
        "cancelled",
        "device_seconds",
        "generated_tokens",
        "kind",
        "latency",
        "name",
        "prompt_tokens",
        "queue",
        "recent",
        "requests",
        "tenant",
    )

    def __init__(self, tenant: str, name: str, kind: Kind) -> None:
        self.tenant = tenant
        self.kind = kind
        self.name = name
        self.requests: defaultdict[OdlaStatus, int] = defaultdict(int)
        self.cancelled = 0
        self.device_seconds = 0.0
        self.prompt_tokens = self.generated_tokens = 0
        self.latency = Histogram(SECONDS)
        self.queue = Histogram(SECONDS)
        self.recent = Latencies()
