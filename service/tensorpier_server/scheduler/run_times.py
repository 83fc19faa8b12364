"""What a finished batch teaches its cost model. A shape's first run also warms a library up, and that is left out."""

from collections.abc import Hashable

from tensorpier_server.scheduler.requests import Batch

_SHAPES_KEPT = 8192
# Warm-up goes unbilled only up to this much for a tenant, and this part of the time after that. Otherwise ever new
# shapes would make its work free.
_WARM_UP_ALLOWANCE_SECONDS = 5.0
_WARM_UP_SHARE = 0.02


class RunTimes:
    """Tells one device's warm-ups from its usual runs."""

    def __init__(self) -> None:
        self.shapes_seen: set[Hashable] = set()  # by its present worker
        self._paid_until: dict[str, float] = {}  # by tenant: when its allowance will be whole again

    def learn(self, batch: Batch, seconds: float, warm_up: float) -> None:
        first, alone = batch.entries[0].item, len(batch.entries) == 1
        if first_run := batch.shape not in self.shapes_seen:
            if len(self.shapes_seen) >= _SHAPES_KEPT:
                self.shapes_seen.clear()
            self.shapes_seen.add(batch.shape)
        if not warm_up or seconds - warm_up > 2 * batch.predicted:
            first.costs.learn(batch.size, seconds - warm_up, first.principal if alone else None, first_run)
        # The whole batch beat what its leader was to take alone. If it is always batched, nothing else shows that.
        if not alone and batch.entries[0].charged > 2 * seconds:
            first.costs.forget_own(first.part.size, first.principal)

    def warm_up_in(self, batch: Batch, seconds: float, now: float) -> float:
        """The seconds of a shape's first run that are neither billed nor learned from."""
        first = batch.entries[0].item
        principal = first.principal if len(batch.entries) == 1 else None
        if not (warm_up := first.costs.warm_up_in(batch.size, seconds, principal)):
            return 0.0
        tenant = first.caller.tenant.name
        paid_until = max(self._paid_until.get(tenant, now), now) + warm_up / _WARM_UP_SHARE
        if (paid_until - now) * _WARM_UP_SHARE > _WARM_UP_ALLOWANCE_SECONDS:
            return 0.0
        self._paid_until[tenant] = paid_until
        return warm_up
