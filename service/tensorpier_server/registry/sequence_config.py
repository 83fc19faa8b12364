"""Reads `sequence_batching`: the control inputs and state tensors that the server adds to a sequence's requests."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorpier.protocol import inference_pb
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array, Shape, element_count, from_raw
from tensorpier_server.registry.labels import inside
from tensorpier_server.spec.config_tensors import Listed, element_of
from tensorpier_server.spec.signature import FREE

_Written: TypeAlias = inference_pb.ModelSequenceBatching
_Kind: TypeAlias = inference_pb.ModelSequenceBatching.Control
START, READY, END = _Kind.CONTROL_SEQUENCE_START, _Kind.CONTROL_SEQUENCE_READY, _Kind.CONTROL_SEQUENCE_END
CORRID = _Kind.CONTROL_SEQUENCE_CORRID

_DEFAULT_IDLE_MICROSECONDS = 10**6  # Triton's
_DATA_FOLDER = "initial_state"
_LARGEST_INITIAL_BYTES = 64 * 1024 * 1024  # of all of a model's states together
_ID_TYPES = (ElementType.INT32, ElementType.UINT32, ElementType.INT64, ElementType.UINT64, ElementType.BYTES)


class Control(NamedTuple):
    """An input that tells the model where in its sequence a request is, or which sequence that is."""

    name: str
    kind: int
    element: ElementType
    false_true: tuple[float, ...]  # empty for a CORRID


class State(NamedTuple):
    """An output that becomes an input of the sequence's next request. Shapes leave out the batch dimension."""

    input_name: str
    output_name: str
    element: ElementType
    dims: Shape
    initial_shape: Shape
    initial_data: bytes | None  # None for zeros
    initial_file: Path | None

    def initial(self) -> Array:
        if self.initial_data is not None:
            label = f"the initial_state of {quoted(self.input_name)}"
            return from_raw(label, self.element, self.initial_shape, self.initial_data)
        if self.element is ElementType.BYTES:
            return np.full(self.initial_shape, b"", np.object_)
        return np.zeros(self.initial_shape, self.element.dtype)


class SequenceConfig(NamedTuple):
    """How a stateful model's sequences are run."""

    idle_microseconds: int
    controls: Sequence[Control]
    states: Sequence[State]
    slots: int | None  # how many sequences one instance of a Python model may hold; None for any number
    positional: bool  # the direct strategy, under which a sequence always has the same place in a batch

    @property
    def idle_seconds(self) -> float:
        return self.idle_microseconds / 1e6

    @property
    def inputs(self) -> list[Listed]:
        controls = [Listed(each.name, each.element, (1,), None, False) for each in self.controls]
        return controls + [Listed(each.input_name, each.element, each.dims, None, False) for each in self.states]

    @property
    def outputs(self) -> list[Listed]:
        return [Listed(each.output_name, each.element, each.dims, None, False) for each in self.states]


def read_sequence_config(folder: Path | None, config: inference_pb.ModelConfig) -> SequenceConfig | None:
    if not config.HasField("sequence_batching"):
        return None
    written = config.sequence_batching
    controls = list(map(_read_control, written.control_input))
    if len({control.kind for control in controls}) < len(controls):
        raise Cause.BAD_REQUEST.error("its sequence_batching has two control inputs of one kind")
    states, room = [], _LARGEST_INITIAL_BYTES
    for each in written.state:
        state, room = _read_state(folder, each, room)
        states.append(state)
    positional = not written.HasField("oldest")
    slots = max(config.max_batch_size, 1) if positional else max(written.oldest.max_candidate_sequences, 0) or None
    idle = written.max_sequence_idle_microseconds or _DEFAULT_IDLE_MICROSECONDS
    sequences = SequenceConfig(idle, controls, states, slots, positional)
    for tensors in (sequences.inputs, sequences.outputs):
        if len({each.name for each in tensors} - {""}) < len(tensors):
            raise Cause.BAD_REQUEST.error(
                "each control input and state of its sequence_batching needs names of its own"
            )
    return sequences


def _read_control(written: _Written.ControlInput) -> Control:
    label = f"the control_input {quoted(written.name)}"
    if len(written.control) != 1:
        raise Cause.BAD_REQUEST.error(f"{label} needs exactly one control")
    (control,) = written.control
    if control.kind == CORRID:
        if (element := element_of(control.data_type)) is None or element not in _ID_TYPES:
            raise Cause.BAD_DTYPE.error(f"{label} needs a data_type: a string, or an integer of 32 or 64 bits")
        return Control(written.name, CORRID, element, ())
    choices: dict[ElementType, Sequence[float]] = {
        ElementType.INT32: control.int32_false_true,
        ElementType.FP32: control.fp32_false_true,
        ElementType.BOOL: control.bool_false_true,
    }
    given = [(element, tuple(values)) for element, values in choices.items() if values]
    if len(given) != 1 or len(given[0][1]) != 2 or control.kind not in (START, READY, END):
        raise Cause.BAD_REQUEST.error(
            f"{label} needs two values in one of int32_false_true, fp32_false_true and bool_false_true"
        )
    return Control(written.name, control.kind, *given[0])


def _read_state(folder: Path | None, written: _Written.State, room: int) -> tuple[State, int]:
    """The state, and the bytes that are left for the initial values of others."""
    label, dims = f"the state {quoted(written.input_name)}", tuple(written.dims)
    if (element := element_of(written.data_type)) is None:
        raise Cause.BAD_DTYPE.error(f"{label} needs a data_type")
    if len(written.initial_state) > 1:
        raise Cause.BAD_REQUEST.error(f"{label} has more than one initial_state")
    shape, file = tuple(1 if size == FREE else size for size in dims), None
    for initial in written.initial_state:
        shape = tuple(initial.dims)
        fits = len(shape) == len(dims) and all(due in (FREE, size) for due, size in zip(dims, shape, strict=True))
        if not fits or FREE in shape or element_of(initial.data_type) not in (None, element):
            raise Cause.BAD_SHAPE.error(
                f"the initial_state of {label} needs its type, and real sizes that fit its dims"
            )
        file = inside(folder, "data_file", initial.data_file, _DATA_FOLDER) if initial.data_file else None
    try:
        room -= max(element_count(label, shape) * element.dtype.itemsize, file.stat().st_size if file else 0)
        if room < 0:
            raise Cause.TOO_LARGE.error(f"its initial states are over the limit of {_LARGEST_INITIAL_BYTES} bytes")
        data = file.read_bytes() if file else None
    except OSError as failure:
        raise Cause.BAD_REQUEST.error(f"the data_file of {label} cannot be read: {failure.strerror}") from None
    return State(written.input_name, written.output_name, element, dims, shape, data, file), room
