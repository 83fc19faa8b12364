"""Buckets, and the life of their graphs. A fake recorder stands in for CUDA."""

import gc
import random
import threading
import weakref

import pytest
import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier_server.backends import background, cuda_graphs
from tensorpier_server.backends.buckets import Buckets
from tensorpier_server.backends.cuda_graphs import MOST_FAILURES, RECURRENCES, BucketGraphs, Recording
from tensorpier_server.backends.device_runs import INDEX_FLAGS
from tensorpier_server.devices.capture_mode import capture_lock
from tensorpier_server.spec.backends import PYTORCH
from tensorpier_server.spec.config_tensors import Listed, Listing
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.shape_rules import OutputSize, Rule, ShapeRules
from tensorpier_server.spec.signature import Signature, TensorSpec
from tests.support.fake_graphs import FakeRecorder
from tests.support.torch_models import TORCH_CPU

SIGNATURE = Signature(
    {name: TensorSpec(name, ElementType.INT64, (-1, -1)) for name in ("ids", "mask")},
    {"each": TensorSpec("each", ElementType.FP32, (-1, -1)), "mean": TensorSpec("mean", ElementType.FP32, (-1,))},
)
LENGTHS = frozenset({("ids", 1), ("mask", 1)})
SIZES = {"each": (None, OutputSize(LENGTHS, LENGTHS))}
PADDED = {"pad_inputs": "ids=7, mask"}


def encoder(inputs):
    ids, mask = inputs["ids"], inputs["mask"]
    mean = (ids * mask).sum(1) / mask.sum(1).clamp(min=1)
    return {"each": ids + mean[:, None], "mean": mean, INDEX_FLAGS: (ids >= 100).any()[None]}


def described(proved=True, *conditions):
    rules = ShapeRules(tuple(Rule(condition, (), "") for condition in conditions), (), 0, None, (), (), SIZES)
    return Description(SIGNATURE, RowVerdict.INDEPENDENT if proved else RowVerdict.UNKNOWN, "", PYTORCH, {}, rules)


def batch(rows, length):
    return {"ids": torch.randint(100, (rows, length)), "mask": torch.ones(rows, length, dtype=torch.int64)}


class Model:
    def __init__(self, run=encoder, recorder=FakeRecorder, proved=True, device=TORCH_CPU, **options):
        self.plain, self.recorded = run, (recorded := [])

        def new_recorder():
            made = recorder(run)
            record = made.record
            made.record = lambda inputs: (recorded.append(tuple(inputs["ids"].shape)), record(inputs))[1]
            return made

        self.graphs = BucketGraphs(described(proved), ModelOptions(**options), device, new_recorder, run, 0.01)

    def replays(self, rows, length, after=RECURRENCES):
        """Whether a graph serves this shape once it has come so many times. Every result must be the plain run's."""
        for _ in range(after + 1):
            background.wait()
            inputs = batch(rows, length)
            if (outputs := self.graphs.run(inputs, tuple(SIGNATURE.outputs))) is not None:
                torch.testing.assert_close(outputs, self.plain(inputs))
        return outputs is not None


@pytest.mark.parametrize("seed", range(8))
def test_every_candidate_holds_its_batch_within_the_models_limits(seed):
    draw = random.Random(seed)
    most_rows, longest, step, max_batch_size = (draw.randint(*span) for span in ((1, 70), (9, 300), (1, 3), (0, 70)))
    rules = f"shape['ids'][0] <= {most_rows}", f"shape['ids'][1] <= {longest}", f"shape['ids'][1] % {step} == 0"
    buckets = Buckets(described(True, *rules), ModelOptions(max_batch_size=max_batch_size, **PADDED))
    for _ in range(50):
        shape = (draw.randint(1, most_rows), step * draw.randint(1, longest // step))
        for bucket in buckets.candidates((shape, shape)):
            assert buckets.fits((shape, shape), bucket)
            assert buckets.fits(buckets.smaller(bucket), bucket)
            rows, length = bucket.shapes[0]
            assert shape[0] <= rows <= min(most_rows, max(shape[0], max_batch_size), 1.5 * shape[0])
            assert shape[1] <= length <= min(longest, max(16, 1.5 * shape[1]))
            assert length % step == 0


def test_few_graphs_serve_every_mix_of_rows_and_lengths():
    model, draw = Model(**PADDED), random.Random(0)
    assert all(model.replays(draw.randint(1, 8), draw.randint(1, 32)) for _ in range(60))
    assert len(set(model.recorded)) == len(model.recorded) <= 6 * 3


@pytest.mark.parametrize(
    ("options", "captured"),
    [
        (PADDED, (12, 24)),
        ({}, (10, 17)),
        ({"proved": False, "rows_declared": True}, (9, 17)),
        ({"proved": False, "rows_declared": True, **PADDED}, (9, 24)),
        ({"proved": False, "batch_across_tenants": True}, (10, 17)),
        ({"proved": False, **PADDED}, (9, 17)),
        ({"max_batch_size": 0, **PADDED}, (9, 17)),
        ({"pad_inputs": "IN__0, mask", "listing": Listing([Listed("IN__0", None, None, None, False)])}, (12, 24)),
    ],
)
def test_only_what_is_allowed_is_padded(options, captured):
    model = Model(**options)
    assert not model.replays(9, 17, after=RECURRENCES - 2)
    assert model.replays(9, 17)
    assert model.recorded == [captured]


def test_shapes_that_the_proof_did_not_trace_and_outputs_of_unknown_length_are_not_padded():
    rules = ShapeRules((), (), 0, None, (("ids", 1),))
    buckets = Buckets(described()._replace(shape_rules=rules), ModelOptions(**PADDED))
    assert [bucket.shapes[0] for bucket in buckets.candidates(((9, 1), (9, 1)))] == [(9, 1)]
    assert [bucket.shapes[0] for bucket in buckets.candidates(((9, 2), (9, 2)))] == [(10, 2), (9, 2)]


def test_a_bad_index_raises_its_flag_and_is_gone_by_the_next_batch():
    model, bad = Model(**PADDED), batch(12, 24)
    assert model.replays(12, 24)
    bad["ids"][11, 23] = 100
    first = model.graphs.run(bad, ())
    assert model.replays(9, 17, after=0)
    assert first[INDEX_FLAGS].item()


def _ignores_the_mask(inputs):
    return {**encoder(inputs), "mean": inputs["ids"].float().mean(1)}


def _mixes_rows(inputs):
    return {**encoder(inputs), "mean": inputs["ids"].sum(1) + 100.0 * len(inputs["ids"])}


def _has_20_positions(inputs):
    """As in RoBERTa, an id of 1 takes no position."""
    return {**encoder(inputs), INDEX_FLAGS: ((inputs["ids"] != 1).sum(1) > 20).any()[None]}


@pytest.mark.parametrize(
    ("run", "serving"), [(_ignores_the_mask, (10, 17)), (_has_20_positions, (10, 17)), (_mixes_rows, (9, 17))]
)
def test_padding_that_changes_the_result_is_not_used(run, serving):
    model = Model(run, **PADDED)
    assert model.replays(9, 17, after=3 * RECURRENCES)
    assert model.recorded[-1] == serving


class Stale(FakeRecorder):
    def record(self, inputs):
        return super().record({name: tensor.clone() for name, tensor in inputs.items()})


class Failing(FakeRecorder):
    def record(self, inputs):
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("recorder", "phrase"), [(Stale, "differs from the plain run"), (Failing, "not permitted")])
def test_a_faulty_graph_never_serves_and_is_soon_given_up(recorder, phrase, caplog):
    model = Model(recorder=recorder, proved=False)
    assert not any(model.replays(2, length) for length in range(8, 20))
    assert len(model.recorded) == MOST_FAILURES
    assert phrase in caplog.text


def test_graphs_are_bounded_in_memory_and_number_and_stale_ones_make_way(monkeypatch):
    large = Model(recorder=lambda run: FakeRecorder(run, TORCH_CPU.run_memory // 14))
    assert [large.replays(1, length) for length in range(20, 26)] == [True] * 4 + [False] * 2
    # Larger buckets have left room for smaller ones.
    assert [large.replays(1, length) for length in range(2, 6)] == [True, True, False, False]
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    model = Model()
    assert [model.replays(1, length) for length in range(2, 6)] == [True, True, False, False]
    monkeypatch.setattr(cuda_graphs, "STALE_SECONDS", 0)
    assert model.replays(1, 5, after=RECURRENCES + 1)


def test_graphs_outlive_a_trim_unless_memory_is_needed(monkeypatch):
    model = Model()
    assert model.replays(2, 5)
    model.graphs.trim()
    assert model.replays(2, 5, after=0)
    assert cuda_graphs.make_room(TORCH_CPU)
    assert (model.replays(2, 5, after=0), model.replays(2, 5)) == (False, True)
    monkeypatch.setattr(cuda_graphs, "_memory_is_scarce", lambda device: True)
    model.graphs.trim()
    assert not model.replays(2, 5, after=0)


@pytest.mark.parametrize("alone", [False, True])
def test_a_lane_never_waits_for_a_capture(alone):
    began, go_on = threading.Event(), threading.Event()

    class Slow(FakeRecorder):
        records_alone = alone

        def record(self, inputs):
            if self.outputs:
                began.set()
                go_on.wait(60)
            return super().record(inputs)

    model = Model(recorder=Slow)
    assert model.replays(4, 5)
    try:
        assert [model.graphs.run(batch(4, 6), ()) for _ in range(RECURRENCES)] == [None] * RECURRENCES
        assert began.wait(60)
        assert not capture_lock.acquire(blocking=False)
        # A smaller batch borrows the graph that is ready.
        assert (model.graphs.run(batch(3, 5), ()) is None) == alone
    finally:
        go_on.set()
    assert model.replays(4, 6, after=0)


def test_two_lanes_replay_at_once(threads):
    model = Model(**PADDED)
    assert model.replays(4, 16)
    assert model.replays(2, 16)
    batches = [batch(2 + 2 * (step % 2), 9 + step % 7) for step in range(200)]
    for inputs, outputs in zip(batches, threads.map(model.graphs.run, batches, [("mean",)] * 200), strict=True):
        torch.testing.assert_close(outputs["mean"], encoder(inputs)["mean"])


def test_graphs_go_with_their_model_and_need_no_collection():
    statics = []

    class Watching(FakeRecorder):
        def record(self, inputs) -> Recording:
            statics.append(weakref.ref(inputs["ids"]))
            return super().record(inputs)

    gc.disable()
    try:
        graphs = BucketGraphs(described(), ModelOptions(), TORCH_CPU, lambda: Watching(encoder), encoder, 0.01)
        for _ in range(RECURRENCES):
            graphs.run(batch(2, 5), ())
        background.wait()
        del graphs
        assert [static() for static in statics] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize("crowded", [True, False])
def test_work_gets_the_graphs_memory_unless_it_asked_for_more_than_a_run_may(crowded, monkeypatch):
    def work():
        if model.replays(2, 5, after=0):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return "done"

    model = Model()
    assert model.replays(2, 5)
    monkeypatch.setattr(cuda_graphs, "free_bytes", lambda device: TORCH_CPU.run_memory - crowded)
    if crowded:
        assert cuda_graphs.with_room(TORCH_CPU, work) == "done"
    else:
        with pytest.raises(torch.OutOfMemoryError):
            cuda_graphs.with_room(TORCH_CPU, work)
        assert model.replays(2, 5, after=0)
