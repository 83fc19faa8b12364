"""The tensors that the server adds to a sequence's request, and takes from its response."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.sequence_config import CORRID, END, READY, START, Control
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.tensors import Tensors


class SequenceInputs:
    """One stateful model's control inputs and state tensors."""

    def __init__(self, model: Model) -> None:
        assert model.sequences is not None
        self.config = config = model.sequences
        self._label, self._signature = model.target.label, model.client_signature
        self._rows = (1,) * bool(model.max_request_rows)
        self.initial = {
            each.input_name: each.initial().reshape(self._rows + each.initial_shape) for each in config.states
        }
        self.state_outputs = {each.output_name: each.input_name for each in config.states}
        ids = [
            each.element for each in config.controls if each.kind == CORRID and each.element is not ElementType.BYTES
        ]
        self._largest_id = min((np.iinfo(element.dtype).max for element in ids), default=None)

    def check(self, given: Sequence[tuple[str, Array]], wanted: Sequence[str], sequence_id: int | str) -> Sequence[str]:
        """Checks what the client sent, before its sequence changes. Returns the outputs that it is to get."""
        for name, array in self._signature.check_inputs(self._label, given).items():
            if self._rows and array.shape[:1] != self._rows:
                raise Cause.BAD_SHAPE.error(
                    f"a request of a sequence has one row, but input {name!r} has shape {list(array.shape)}"
                )
        most = self._largest_id
        if most is not None and (isinstance(sequence_id, str) or not 0 <= sequence_id <= most):
            raise Cause.BAD_REQUEST.error(f"{self._label} needs a sequence_id that is a number up to {most}")
        return self._signature.check_outputs(self._label, wanted)

    def supplied(self, sequence_id: int | str, start: bool, end: bool, state: Tensors) -> Tensors:
        return self._controls(sequence_id, {START: start, END: end, READY: True}) | state

    def filler(self, job: Job) -> Callable[[], Tensors] | None:
        """What makes the inputs of a request that only keeps an empty place in the job's batch."""
        return partial(self._blanks, job.inputs) if self.config.positional and self._rows else None

    def split(self, outputs: Tensors, shown: Sequence[str], latest: Tensors) -> Tensors:
        """The outputs that the client is to get. Those that are state go into `latest`, by their inputs' names."""
        latest |= {self.state_outputs[name]: array for name, array in outputs.items() if name in self.state_outputs}
        return {name: array for name, array in outputs.items() if name in shown or name not in self.state_outputs}

    def _blanks(self, like: Tensors) -> Tensors:
        blanks = {
            name: np.full(each.shape, b"" if each.dtype.hasobject else 0, each.dtype) for name, each in like.items()
        }
        return blanks | self._controls(0, dict.fromkeys((START, END, READY), False))

    def _controls(self, sequence_id: int | str, flags: dict[int, bool]) -> Tensors:
        return {
            each.name: np.array(_value_of(each, sequence_id, flags), each.element.dtype, ndmin=len(self._rows) + 1)
            for each in self.config.controls
        }


def _value_of(control: Control, sequence_id: int | str, flags: dict[int, bool]) -> object:
    if control.kind != CORRID:
        return control.false_true[flags[control.kind]]
    return str(sequence_id or "").encode() if control.element is ElementType.BYTES else sequence_id
