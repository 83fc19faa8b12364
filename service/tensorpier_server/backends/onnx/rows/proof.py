"""Turns the trace of a model into a verdict."""

from collections.abc import Iterable

import onnx

from tensorpier_server.backends.onnx.rows.sizes import BATCH
from tensorpier_server.backends.onnx.rows.trace import SHAPE_READERS, Axes, Refusal, Trace, names_read, quoted
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import RowProof, Unproved
from tensorpier_server.spec.description import RowVerdict


def prove_rows(model: onnx.ModelProto) -> RowProof:
    """Whether requests to a model that onnxruntime can load may be batched along axis 0. It needs no large weights."""
    proof = _prove(model, ())
    # The dynamo exporter reads a length off one input and applies it to another, whose axis has the same name. ONNX
    # Runtime does not hold requests to such names, so the server must, or else run them alone.
    if proof.verdict is RowVerdict.UNKNOWN and (equal_axes := _axes_named_alike(model.graph)):
        return _prove(model, equal_axes)
    return proof


def _axes_named_alike(graph: onnx.GraphProto) -> tuple[Axes, ...]:
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    named: dict[str, list[tuple[str, int]]] = {}
    for declared in graph.input:
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
            if axis and dim.dim_param and declared.name not in weights:
                named.setdefault(dim.dim_param, []).append((declared.name, axis))
    return tuple(tuple(axes) for axes in named.values() if len(axes) > 1)


def _prove(model: onnx.ModelProto, equal_axes: tuple[Axes, ...]) -> RowProof:
    try:
        trace = Trace(model, equal_axes)
    except Unproved as error:
        return RowProof(RowVerdict.UNKNOWN, str(error))

    refusals = sorted(trace.refusals, key=lambda refusal: refusal.position)
    outputs = [_judge_output(output.name, trace.values.get(output.name)) for output in model.graph.output]
    findings = [
        *(RowProof(RowVerdict.MIXED, refusal.reason) for refusal in _mixing_outputs(model.graph, trace, refusals)),
        *(finding for finding in outputs if finding.verdict is RowVerdict.MIXED),
        # Even a node that feeds no output counts: it could fail for one batch size and not for another.
        *(RowProof(RowVerdict.UNKNOWN, refusal.reason) for refusal in refusals),
        *(finding for finding in outputs if finding.verdict is RowVerdict.UNKNOWN),
    ]
    return findings[0] if findings else RowProof(RowVerdict.INDEPENDENT, equal_axes=equal_axes)


def _judge_output(name: str, value: Value | None) -> RowProof:
    subject = f"output {quoted(name)}"
    if value is None or not value.batched:
        return RowProof(RowVerdict.UNKNOWN, f"{subject} has no batch axis")
    if value.numbering:
        return RowProof(RowVerdict.UNKNOWN, f"{subject} depends on a row's position in the batch")
    if value.batch_axis != 0:
        return RowProof(RowVerdict.MIXED, f"{subject} has the batch on axis {value.batch_axis}")
    if value.shape[0] != BATCH:
        return RowProof(RowVerdict.UNKNOWN, f"{subject} has the batch folded with another axis")
    return RowProof(RowVerdict.INDEPENDENT)


def _mixing_outputs(graph: onnx.GraphProto, trace: Trace, refusals: list[Refusal]) -> list[Refusal]:
    """The mixing nodes that lie on a path along which elements, not just shapes, go from an input to an output."""
    mixing = [refusal for refusal in refusals if refusal.mixes]
    if not mixing:
        return []
    # Vertices are tensors, by name, and nodes, by position.
    edges: list[tuple[str | int, str | int]] = []
    for position, node in enumerate(graph.node):
        if node.op_type not in SHAPE_READERS:
            edges += [(name, position) for name in names_read(node)]
            edges += [(position, name) for name in node.output if name]
    after_inputs = _reachable((declared.name for declared in trace.inputs), edges)
    before_outputs = _reachable((declared.name for declared in graph.output), ((end, start) for start, end in edges))
    on_a_path = after_inputs & before_outputs
    return [refusal for refusal in mixing if refusal.position in on_a_path]


def _reachable(starts: Iterable[str], edges: Iterable[tuple[str | int, str | int]]) -> set[str | int]:
    neighbours: dict[str | int, list[str | int]] = {}
    for start, end in edges:
        neighbours.setdefault(start, []).append(end)
    reached: set[str | int] = set()
    pending: list[str | int] = list(starts)
    while pending:
        reached.add(vertex := pending.pop())
        pending += neighbours.pop(vertex, ())
    return reached
