"""What a request to a model may ask beyond plain tensors, on either protocol: shared memory and classification."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from tensorpier.protocol import tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array
from tensorpier_server.api import classification, rules
from tensorpier_server.api.region import Region
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.staging import Stage
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import Inputs, ModelInfo, Response
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.tenants.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.tenants.request_context import RequestContext

REGION, _SIZE, _OFFSET = "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"
_CLASSES = "classification"
PARAMETERS = (REGION, _SIZE, _OFFSET, _CLASSES)


class _Window(NamedTuple):
    label: str  # of its tensor
    region: str
    offset: int
    size: int


class _Input(NamedTuple):
    name: str
    label: str
    element: ElementType
    shape: Sequence[int]
    window: _Window


class Extensions:
    """The shared-memory and classification parameters of one request.

    It holds the regions that it names, so they can be unregistered while it runs. Parameters are given by their
    names on the wire, with None for one that is absent.
    """

    def __init__(self, engine: Engine, regions: Regions, context: RequestContext) -> None:
        self._settings = engine.settings
        self._stage = partial(engine.allocate, to_keep=False)
        self._regions = regions
        self._context = context
        self._held: dict[str, Region] = {}
        self._inputs: list[_Input] = []
        self._classes: dict[str, int] = {}
        self._classes_bytes = 0  # of the latest response
        self.in_regions: dict[str, _Window] = {}  # the outputs whose data is left out of the reply

    def add_input(
        self, name: str, label: str, element: ElementType, shape: Sequence[int], parameters: Mapping[str, object]
    ) -> None:
        self._inputs.append(_Input(name, label, element, shape, _window(label, parameters)))

    def add_output(self, name: str, parameters: Mapping[str, object]) -> None:
        label = f"output {quoted(name)}"
        if name in self._classes or name in self.in_regions:
            raise Cause.BAD_REQUEST.error(f"{label} is asked for twice, with classification or shared memory")
        count = _whole_number(label, _CLASSES, parameters)
        if any(parameters.get(key) is not None for key in (REGION, _SIZE, _OFFSET)):
            if count:
                raise Cause.BAD_REQUEST.error(f"{label} cannot have both classification and shared memory")
            self.in_regions[name] = _window(label, parameters)
        elif count:
            self._classes[name] = count

    async def with_region_inputs(self, inline: Inputs) -> Inputs:
        """All of the request's inputs. Call it once every input and output has been added."""
        if self._context.keep is not None and (self._classes or self.in_regions):
            raise Cause.BAD_REQUEST.error("outputs that are kept take neither classification nor shared memory")
        for window in (*(given.window for given in self._inputs), *self.in_regions.values()):
            await self._hold_region(window)
        if not self._inputs:
            return inline
        size, limit = sum(given.window.size for given in self._inputs), self._settings.max_request
        if self._context.reservation.size + size > limit:
            raise rules.request_too_large(str(self._context.reservation.size + size), limit)
        self._context.reservation.grow(size)
        strings = any(given.element is ElementType.BYTES for given in self._inputs)
        heavy = _is_heavy(size, strings)
        return [*inline, *await off_loop_if(heavy, self._context.caller, _read, self._inputs, self._held, self._stage)]

    async def finish(self, response: Response) -> Response:
        """The response with its outputs classified, or written to their regions, as the request asked."""
        model, outputs = response.model, dict(response.outputs)
        assert model is not None
        self._context.reservation.shrink(self._classes_bytes)
        self._classes_bytes = 0
        for name in (*self._classes, *self.in_regions):
            if (spec := model.signature.outputs.get(name)) is not None and spec.sequence:
                raise Cause.BAD_REQUEST.error(
                    f"output {name!r} is a sequence of tensors, which takes neither classification nor shared memory"
                )
        for name, count in self._classes.items():
            if name in outputs:  # an optional one may be absent
                outputs[name] = await self._classify(model, name, count, outputs)
        if placed := {name: outputs[name] for name in self.in_regions if name in outputs}:
            size = sum(array.nbytes for array in placed.values())
            heavy = _is_heavy(size, any(array.dtype.hasobject for array in placed.values()))
            await off_loop_if(heavy, self._context.caller, _write, placed, self.in_regions, self._held)
        return replace(response, outputs=outputs)

    async def _classify(self, model: ModelInfo, name: str, count: int, outputs: Tensors) -> Array:
        scores, reservation = outputs[name], self._context.reservation
        shape = classification.result_shape(f"output {name!r}", scores, count, scores.ndim >= model.batched_from_rank)
        room = sum(array.nbytes for array in outputs.values()) - scores.nbytes, self._settings.max_response
        before = reservation.size
        classes = await classification.classify(scores, shape, model.labels.get(name, ()), *room, reservation)
        self._classes_bytes += reservation.size - before
        return classes

    async def _hold_region(self, window: _Window) -> None:
        label, name, offset, size = window
        if (region := self._held.get(name)) is None:
            region = self._held[name] = await self._regions.find(self._context.caller, name)
        if offset + size > region.size:
            raise Cause.BAD_REQUEST.error(
                f"{label} takes {size} bytes from offset {offset}, "
                f"but the shared-memory region {quoted(name)} has only {region.size} bytes"
            )


def _window(label: str, parameters: Mapping[str, object]) -> _Window:
    name = parameters.get(REGION)
    if not isinstance(name, str) or parameters.get(_SIZE) is None:
        raise Cause.BAD_REQUEST.error(f"{label} needs both parameters {REGION}, a string, and {_SIZE}")
    return _Window(label, name, _whole_number(label, _OFFSET, parameters), _whole_number(label, _SIZE, parameters))


def _whole_number(label: str, name: str, parameters: Mapping[str, object]) -> int:
    value = parameters.get(name)
    if value is None:
        return 0
    if type(value) is not int or value < 0:
        raise Cause.BAD_REQUEST.error(
            f"the parameter {name} of {label} must be an integer and not negative, but is {quoted(str(value))}"
        )
    return value


def _is_heavy(size: int, strings: bool) -> bool:
    return size > (LOOP_BYTES if strings else COPIED_ON_LOOP_BYTES)


def _read(inputs: Sequence[_Input], regions: Mapping[str, Region], stage: Stage) -> list[tuple[str, Array]]:
    arrays = []
    for name, label, element, shape, window in inputs:
        data = regions[window.region].read_into(stage(window.size).data, window.offset)
        arrays.append((name, tensors.from_raw(label, element, shape, data)))
    return arrays


def _write(outputs: Tensors, windows: Mapping[str, _Window], regions: Mapping[str, Region]) -> None:
    """Nothing is written unless all of them fit."""
    raw = {name: tensors.to_raw(array) for name, array in outputs.items()}
    for name, data in raw.items():
        if data.nbytes > windows[name].size:
            raise Cause.BAD_REQUEST.error(
                f"output {name!r} needs {data.nbytes} bytes, but its window in the shared-memory region "
                f"{quoted(windows[name].region)} has {windows[name].size} ({_SIZE})"
            )
    for name, data in raw.items():
        regions[windows[name].region].write(windows[name].offset, data)
