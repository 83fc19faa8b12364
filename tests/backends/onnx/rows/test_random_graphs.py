import math
from collections import Counter
from random import Random

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorpier_server.backends.onnx.rows import RowVerdict, prove_rows
from tensorpier_server.backends.onnx.rows.trace import Trace
from tensorpier_server.scheduler import chunks
from tensorpier_server.spec.jobs import Job
from tests.backends.onnx.rows.random_graphs import Graph
from tests.backends.onnx.rows.running import (
    REJECTED,
    assert_close,
    assert_merged_equals_alone,
    load,
    make_requests,
    merge,
)

MOVES_PER_GRAPH = 8
# Some later seeds feed an empty tensor to a GRU, on which onnxruntime aborts the process.
LAST_SEED = 999


def merged_runs(graph, model, session):
    """Sets of requests with their merged outputs: at the size the graph was grown for, and at others that run."""
    size = graph.free_size
    trials = [([1, graph.rows - 1], [size]), ([2, 1, 3], [size]), ([1, 2], [2 * size]), ([2, 2], [size, 1, 2 * size])]
    for row_counts, free_sizes in trials:
        requests = make_requests(model, row_counts, free_sizes)
        try:
            outputs = session.run(None, merge(requests))
        except REJECTED:
            continue
        yield requests, outputs


def check_slices(session, inputs, whole):
    """Cut and joined as the scheduler does it."""
    names = [output.name for output in session.get_outputs()]
    job = Job(None, inputs, names, size=0, rows=len(whole[0]))
    for step in (1, 2):
        slices = chunks.Chunks()
        while rows := min(step, job.rows - slices.rows):
            answer = session.run(None, chunks.cut(job, slices.rows, rows).inputs)
            assert slices.add(rows, dict(zip(names, answer, strict=True)))
        for joined, expected in zip(slices.join().values(), whole, strict=True):
            assert_close(joined, expected)


def check_verdict(graph, tally):
    model = graph.model(graph.tensors[-1:])
    try:
        session = load(model)
    except REJECTED:
        return
    verdict = prove_rows(model).verdict
    tally[verdict] += 1
    if verdict is RowVerdict.INDEPENDENT:
        for requests, outputs in merged_runs(graph, model, session):
            assert_merged_equals_alone(session, requests, outputs)
            tally["compared"] += 1
            check_slices(session, merge(requests), outputs)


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
    for requests, outputs in merged_runs(graph, model, session):
        bindings = Bindings(rows=len(outputs[0]))
        first_request = session.run(None, requests[0])
        for name, merged, alone in zip(names, outputs, first_request, strict=True):
            value = values[name]
            for size, actual in zip(value.shape, merged.shape, strict=True):
                bindings.check(size, actual)
            if value.items is not None:
                for item, actual in zip(value.items, merged.ravel().tolist(), strict=True):
                    bindings.check(item, actual)
            if value.batched and merged.size:
                axis, laps = value.batch_axis, bindings.evaluate(value.laps)
                by_row = np.moveaxis(merged, axis, 0).reshape(laps, bindings.rows, -1)
                assert_close(by_row[:, : len(first_request[0])].ravel(), np.moveaxis(alone, axis, 0).ravel())
            elif not value.batched and not value.batch_sized:
                assert_close(merged, alone)
            tally["tensors"] += 1


def explore(seed, tally):
    graph = Graph(Random(seed))
    try:
        for _ in range(MOVES_PER_GRAPH):
            undo = graph.grow()
            check_verdict(graph, tally)
            # Nothing after a refused node is ever proved, so growing on from one would test nothing.
            if Trace(graph.model([])).refusals:
                undo()
        check_every_tensor(graph, tally)
    except AssertionError as error:
        error.add_note(onnx.printer.to_text(graph.model(graph.tensors[-1:])))
        raise


def test_whatever_is_proved_independent_gives_the_same_answers_merged_or_sliced_as_alone():
    tally = Counter()

    @settings(max_examples=150)
    @given(seed=st.integers(0, LAST_SEED))
    def check(seed):
        explore(seed, tally)

    check()
    graphs = sum(tally[verdict] for verdict in RowVerdict)
    assert all(tally[verdict] > graphs / 8 for verdict in RowVerdict), tally
    assert tally["compared"] > tally[RowVerdict.INDEPENDENT], tally
    assert tally["tensors"] > graphs, tally
