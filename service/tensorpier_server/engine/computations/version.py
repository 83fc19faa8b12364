"""A computation in a model's place. It is checked once, and its constants hold their room until it goes."""

from collections.abc import Awaitable, Callable

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.engine.computations.checking import may_match
from tensorpier_server.engine.computations.computation import MAX_DEPTH, Computation
from tensorpier_server.engine.computations.steps import ModelStep
from tensorpier_server.executor.budget import EvictionPriority
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import ModelLoadContext, Version
from tensorpier_server.spec.signature import TensorSpec


class ComputedVersion(Version):
    """A model version that is a computation.

    It is never evicted: a request pins it while a step's model waits for room, which could then be for ever.
    """

    def __init__(
        self,
        load_context: ModelLoadContext,
        name: str,
        number: str,
        counters: Counters,
        build: Callable[[], Awaitable[Computation]],
        replacing: Version | None = None,
    ) -> None:
        super().__init__(load_context.budget, EvictionPriority.PINNED, name, number, counters)
        self._build = build
        self._replacing = replacing

    async def load(self, only_if_free: bool = False) -> None:
        computation = await self._build()
        del self._build  # it may hold the request that brought the constants
        self.size = computation.constants.size
        self.budget.check_fits("its constants are", self.size)
        # Its constants reach a device only with its first run, so it may borrow the room of the version before.
        replacing, self._replacing = self._replacing, None
        if replacing is not None:
            replacing.budget.leave(replacing)
        try:
            if self.size:
                await self.budget.enter(self)
        finally:
            if replacing is not None and replacing.loaded is not None:
                replacing.budget.add(replacing)
        self.loaded = self.known = computation

    def steps(self) -> list[Version]:
        found: list[Version] = []
        level: list[Version] = [self]
        for _ in range(MAX_DEPTH):
            level = list(dict.fromkeys(called for caller in level for called in self._called_by(caller)))
            found += level
        return found

    def _called_by(self, caller: Version) -> list[Version]:
        if not isinstance(model := caller.loaded, Computation):
            return []
        steps = [step for step in model.graph.steps if isinstance(step, ModelStep)]
        try:
            return [_require_fit(step, model.find_model(step.model).find(step.version)) for step in steps]
        except OdlaError as error:
            cause = Cause.UNAVAILABLE if error.cause is Cause.UNAVAILABLE else Cause.OUT_OF_SERVICE
            raise cause.error(f"one of the steps of model {self.name!r} cannot run: {error}") from None

    def _unload(self) -> None:
        if isinstance(self.loaded, Computation):
            self.loaded.constants.leave_devices()
        self.loaded = None
        self.budget.leave(self)


def _require_fit(step: ModelStep, version: Version) -> Version:
    """The model may have been reloaded, with other tensors, since the step was checked."""
    if (model := version.known) is not None and step.signature is not model.client_signature:
        now, before = model.client_signature, step.signature
        needed = {name for name, spec in now.inputs.items() if not spec.optional}
        pairs = [(now.inputs.get(name), before.inputs.get(name)) for name in step.inputs]
        pairs += [(now.outputs.get(name), before.outputs.get(name)) for name in step.outputs]
        if not needed <= step.inputs.keys() or not all(_may_stand_for(*pair) for pair in pairs):
            raise Cause.BAD_REQUEST.error(f"the inputs or outputs of {version.label} no longer fit")
    return version


def _may_stand_for(now: TensorSpec | None, before: TensorSpec | None) -> bool:
    if now is None or before is None:
        return now is before
    return now.element is before.element and (None in (now.shape, before.shape) or may_match(before.shape, now.shape))
