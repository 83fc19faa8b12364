"""Recurrent layers, which run over `[time, samples, features]`."""

from tensorpier_server.backends.onnx.rows.alignment import require_same_rows
from tensorpier_server.backends.onnx.rows.sizes import Size
from tensorpier_server.backends.onnx.rows.step import Rule, Step, each
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Unproved

_LENGTHS, _INITIAL_STATES = 4, (5, 6)


def _recurrent(step: Step) -> list[Value]:
    if step.attribute("layout"):
        raise Unproved("has a layout that onnxruntime does not run")
    source = step.tensor(0)
    time, samples, _ = source.shape
    source.forbid_batch_on([0, 2], "carries its state along")
    for index in filter(step.has, _INITIAL_STATES):
        require_same_rows(source, step.tensor(index))
    if step.has(_LENGTHS):
        require_same_rows(source.with_shape([samples]), step.tensor(_LENGTHS))
    directions = Size(2 if step.attribute("direction") == b"bidirectional" else 1)
    state = (directions, samples, Size(int(step.attribute("hidden_size"))))
    return [source.with_shape((time, *state)), source.with_shape(state), source.with_shape(state)]


RULES: dict[str, Rule] = each("GRU LSTM RNN", _recurrent)
