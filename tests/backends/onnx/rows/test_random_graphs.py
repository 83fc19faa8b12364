import asyncio
import math
from collections import Counter
from random import Random

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorpier_server.backends.onnx.rows import RowVerdict, output_sizes, prove_rows
from tensorpier_server.backends.onnx.rows.trace import Trace
from tensorpier_server.scheduler import batching
from tensorpier_server.spec.jobs import Job
from tests.backends.onnx.rows.random_graphs import Graph
from tests.backends.onnx.rows.random_layers import LAYERS, LayerGraph
from tests.backends.onnx.rows.running import (
    REJECTED,
    assert_batched_equals_alone,
    assert_close,
    batch_of,
    load,
    make_requests,
)

MOVES_PER_GRAPH = 8
# Some later seeds feed an empty tensor to a GRU, on which onnxruntime aborts the process.
LAST_SEED = 999


def batched_runs(graph, model, session):
    """Sets of requests with their batched outputs: at the size the graph was grown for, and at others that run."""
    size = graph.free_size
    trials = [([1, graph.rows - 1], [size]), ([2, 1, 3], [size]), ([1, 2], [2 * size]), ([2, 2], [size, 1, 2 * size])]
    for row_counts, free_sizes in trials:
        requests = make_requests(model, row_counts, free_sizes)
        try:
            outputs = session.run(None, batch_of(requests))
        except REJECTED:
            continue
        yield requests, outputs


def check_chunks(session, inputs, whole):
    """Cut and joined as the scheduler does it."""
    names = [output.name for output in session.get_outputs()]
    job = Job(None, inputs, names, size=0, rows=len(whole[0]))
    for step in (1, 2):
        chunks = batching.Chunks()
        while rows := min(step, job.rows - chunks.rows):
            outputs = session.run(None, batching.cut(job, chunks.rows, rows).inputs)
            assert chunks.add(rows, dict(zip(names, outputs, strict=True)))
        for joined, expected in zip(asyncio.run(chunks.join()).values(), whole, strict=True):
            assert_close(joined, expected)


def check_verdict(graph, tally):
    model = graph.model(graph.tensors[-1:])
    try:
        session = load(model)
    except REJECTED:
        return
    proof = prove_rows(model)
    tally[proof.verdict] += 1
    tally[graph.last_move, proof.verdict is RowVerdict.INDEPENDENT] += 1
    check_behind_unknown_node(graph, model, proof.verdict, tally)
    if proof.verdict is RowVerdict.INDEPENDENT:
        for requests, outputs in batched_runs(graph, model, session):
            if any(len({requests[0][name].shape[axis] for name, axis in axes}) > 1 for axes in proof.equal_axes):
                continue
            assert_batched_equals_alone(session, requests, outputs)
            tally["compared"] += 1
            check_chunks(session, batch_of(requests), outputs)


def check_behind_unknown_node(graph, model, verdict, tally):
    """An If that passes an input on hides it from the proof. That may lose a finding, and must never add one."""
    hidden = onnx.ModelProto.FromString(model.SerializeToString())
    for node in hidden.graph.node:
        node.input[:] = ["hidden" if name == "x" else name for name in node.input]
    passed_on = onnx.helper.make_empty_tensor_value_info("same")
    branch = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["same"])], "branch", [], [passed_on])
    hidden.graph.node.append(onnx.helper.make_node("If", ["yes"], ["hidden"], then_branch=branch, else_branch=branch))
    hidden.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "yes"))
    found = prove_rows(hidden).verdict
    assert found is RowVerdict.UNKNOWN or (found, verdict) == (RowVerdict.MIXED, RowVerdict.MIXED)
    tally["mixed behind an unknown node"] += found is RowVerdict.MIXED


class Bindings:
    """The numbers that symbols stand for in one run, learned from the first place where each appears."""

    def __init__(self, rows):
        self.rows = rows
        self.numbers = {}

    def evaluate(self, size):
        return size.factor * self.rows**size.rows * math.prod(self.numbers[symbol] for symbol in size.symbols)

    def check(self, size, actual):
        unbound = [symbol for symbol in size.symbols if symbol not in self.numbers]
        if len(unbound) == 1:
            self.numbers[unbound[0]] = 1
            rest = self.evaluate(size)
            self.numbers[unbound[0]] = actual // rest if rest else 0
        if len(unbound) <= 1:
            assert self.evaluate(size) == actual


def check_every_tensor(graph, tally):
    """Holds each traced value to its definition, which also covers tensors that could never be outputs."""
    names = [declared.name for declared in graph.inputs] + [name for node in graph.nodes for name in node.output]
    model = graph.model(names)
    try:
        session = load(model, optimize=False)
    except REJECTED:
        return
    values = Trace(model).values
    for requests, outputs in batched_runs(graph, model, session):
        bindings = Bindings(rows=len(outputs[0]))
        last_row = session.run(None, {name: array[-1:] for name, array in requests[-1].items()})
        for name, batched, alone in zip(names, outputs, last_row, strict=True):
            value = values[name]
            for size, actual in zip(value.shape, batched.shape, strict=True):
                bindings.check(size, actual)
            if value.items is not None:
                for item, actual in zip(value.items, batched.ravel().tolist(), strict=True):
                    bindings.check(item, actual)
            if value.bound is not None and set(value.bound.symbols) <= set(bindings.numbers):
                assert np.all((alone >= 0) & (alone < bindings.evaluate(value.bound)))
            if value.numbering and value.numbering.stride is None:
                continue
            if value.numbering:
                columns = slice(None) if value.numbering.column is None else value.numbering.column
                alone = alone.copy()
                alone[..., columns] += (bindings.rows - 1) * bindings.evaluate(value.numbering.stride)
            if value.batched and batched.size:
                axis, laps = value.batch_axis, bindings.evaluate(value.laps)
                by_row = np.moveaxis(batched, axis, 0).reshape(laps, bindings.rows, -1)
                assert_close(by_row[:, -1].ravel(), np.moveaxis(alone, axis, 0).ravel())
            elif not value.batched and not value.batch_sized:
                assert_close(batched, alone)
            tally["tensors"] += 1


def check_output_sizes(graph, tally):
    """A size that is said to equal an input's does, and one whose inputs' sizes stay the same stays too."""
    model = graph.model([name for node in graph.nodes for name in node.output])
    try:
        session = load(model, optimize=False)
    except REJECTED:
        return
    described, seen = output_sizes(model, (), ()), {}
    for requests, outputs in batched_runs(graph, model, session):
        for declared, array in zip(model.graph.output, outputs, strict=True):
            for axis, (size, actual) in enumerate(zip(described[declared.name], array.shape, strict=True)):
                if size is not None:
                    sources = [requests[0][name].shape[at] for name, at in sorted(size.depends_on)]
                    assert seen.setdefault((declared.name, axis, *sources), actual) == actual
                    assert all(requests[0][name].shape[at] == actual for name, at in size.equals)
                    tally["copied sizes"] += bool(size.equals)


def explore(graph, tally):
    try:
        for _ in range(MOVES_PER_GRAPH):
            undo = graph.grow()
            check_verdict(graph, tally)
            # Nothing after a refused node is ever proved, so growing on from one would test nothing.
            if Trace(graph.model([])).refusals:
                undo()
        check_every_tensor(graph, tally)
        check_output_sizes(graph, tally)
    except AssertionError as error:
        error.add_note(onnx.printer.to_text(graph.model(graph.tensors[-1:])))
        raise


def test_whatever_is_proved_independent_gives_the_same_outputs_in_a_batch_or_in_chunks_as_alone():
    tally = Counter()

    @settings(max_examples=150)
    @given(seed=st.integers(0, LAST_SEED))
    def check(seed):
        explore(Graph(Random(seed)), tally)

    check()
    graphs = sum(tally[verdict] for verdict in RowVerdict)
    assert all(tally[verdict] > graphs / 8 for verdict in RowVerdict), tally
    assert tally["compared"] > tally[RowVerdict.INDEPENDENT], tally
    assert tally["tensors"] > graphs, tally
    assert tally["copied sizes"], tally
    assert tally["mixed behind an unknown node"] > tally[RowVerdict.MIXED] / 3, tally


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 400), marks=pytest.mark.slow)], ids=str)
def test_the_same_holds_for_indices_by_row_and_for_fused_layers(seeds):
    tally = Counter()
    for seed in seeds:
        explore(LayerGraph(Random(seed)), tally)
    assert all(tally[layer.__name__, True] and tally[layer.__name__, False] for layer in LAYERS), tally
