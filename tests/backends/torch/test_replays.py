"""When a CUDA graph is captured and kept. A stand-in records and replays on the CPU, on a clock of its own."""

import threading

import pytest
import torch
from torch import nn

from tensorpier_server.backends.torch import effects, runner
from tensorpier_server.backends.torch.archive import read_program
from tensorpier_server.backends.torch.replays import MOST_GRAPHS, RECURRENCES, Recording, Replays
from tests.support.torch_models import TORCH_CPU, Function, Loaded, save

NODES = 100


class StandIn:
    """Like a graph, it replays on the tensors that it recorded, and into the same outputs."""

    def __init__(self, eager_seconds=0.001, replay_seconds=0.0002, size=100, failure=None):
        self.eager_seconds, self.replay_seconds, self.size, self.failure = eager_seconds, replay_seconds, size, failure
        self.now = self.captures = self.replays = 0

    def record(self, compute, inputs):
        def replay():
            self.now += self.replay_seconds
            self.replays += 1
            for output, fresh in zip(outputs, compute(inputs), strict=True):
                output.copy_(fresh)

        self.captures += 1
        if self.failure:
            raise self.failure
        outputs = compute(inputs)
        return Recording(replay, outputs, self.size)

    def wait(self):
        pass


class Policy:
    def __init__(self, room=10**6, **behaviour):
        self.device = StandIn(**behaviour)
        self.replays = Replays(self.device, NODES, room, lambda: self.device.now)

    def replayed(self, length=1, after=RECURRENCES):
        """Whether a graph answers this shape, once it has come so many times."""

        def eager(inputs):
            self.device.now += self.device.eager_seconds
            eager_runs.append(inputs)
            return [inputs[0] + 1]

        answers = []
        for step in range(after + 1):
            eager_runs = []
            answers += self.replays.run(eager, lambda inputs: [inputs[0] + 1], [torch.full([length], step)])
        assert [answer.tolist() for answer in answers] == [[step + 1] * length for step in range(after + 1)]
        return not eager_runs


def test_a_shape_is_captured_once_it_recurs():
    policy = Policy()
    assert not any(policy.replayed(length, after=RECURRENCES - 2) for length in range(1, 50))
    assert policy.device.captures == 0
    assert policy.replayed(50, after=20)
    assert policy.device.captures == 1


@pytest.mark.parametrize(
    ("behaviour", "captures"),
    [({"eager_seconds": 0.05}, 0), ({"replay_seconds": 0.00095}, 1), ({"size": 10**7}, 1), ({"room": 4}, 0)],
    ids=["waits for the device", "no faster", "too large", "its input is too large"],
)
def test_a_graph_that_does_not_pay_is_not_kept_or_tried_again(behaviour, captures):
    policy = Policy(**behaviour)
    assert not policy.replayed(after=20)
    assert policy.device.captures == captures


@pytest.mark.parametrize(("failure", "captures"), [(RuntimeError("not permitted"), 1), (torch.OutOfMemoryError(), 2)])
def test_a_failed_capture_costs_no_request_its_answer(failure, captures):
    policy = Policy(failure=failure)
    assert (policy.replayed(1), policy.replayed(2), policy.device.captures) == (False, False, captures)


@pytest.mark.parametrize(("behaviour", "kept"), [({}, MOST_GRAPHS), ({"size": 300_000}, 3)])
def test_graphs_are_bounded_in_number_and_memory_until_they_are_dropped(behaviour, kept):
    policy = Policy(**behaviour)
    assert sum(policy.replayed(length) for length in range(1, 40)) == kept
    policy.replays.drop()
    assert (policy.replayed(1, after=0), policy.replayed(1)) == (False, True)


def test_a_lane_never_replays_the_other_lanes_graph(threads):
    policy = Policy()
    assert policy.replayed()
    assert threads.submit(lambda: (policy.replayed(after=0), policy.replayed())).result() == (False, True)


def test_a_lane_does_not_wait_for_a_capture_in_the_other(threads):
    slow, quick, began, go_on = Policy(), Policy(), threading.Event(), threading.Event()
    record = slow.device.record
    slow.device.record = lambda *arguments: (began.set(), go_on.wait(30), record(*arguments))[-1]
    capturing = threads.submit(slow.replayed)
    assert began.wait(30)
    assert not quick.replayed(after=10)
    go_on.set()
    assert capturing.result()
    assert quick.replayed(after=1)


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: x[x > 0], "reads values"),
        (lambda x: x * x.sum().long().item(), "reads values"),
        (lambda x: (x + 1).index_put_((x > 0,), x[0, 0]), "reads values"),
        (lambda x: x.masked_fill(x > 0, x[0, 0]), "reads values"),
        (lambda x: torch.linalg.inv(x.T @ x), "reads values"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "control flow"),
        (lambda x: x + torch.rand_like(x), "random"),
    ],
)
def test_programs_that_are_never_captured(tmp_path, function, phrase):
    program = read_program(save(tmp_path / "model.pt2", Function(function), torch.ones(2, 4)), "cpu")
    assert phrase in effects.why_not_replayable(program.exported.graph_module)


@pytest.mark.parametrize("switched_on", [True, False])
def test_a_runner_replays_a_real_program_until_it_is_trimmed(tmp_path, monkeypatch, switched_on):
    def on_its_clock(recorder, nodes, room):
        return Replays(recorder, nodes, room, lambda: device.now)

    device = StandIn(replay_seconds=0)
    monkeypatch.setitem(runner._RECORDERS, "cpu", lambda: device)
    monkeypatch.setattr(runner, "Replays", on_its_clock)
    module = Function(lambda x, calls, drop: drop(x.mul_(2) + calls.add_(1)), calls=torch.zeros(1), drop=nn.Dropout())
    loaded = Loaded(save(tmp_path / "model.pt2", module.eval(), torch.ones(2, 4)), TORCH_CPU, cuda_graphs=switched_on)
    answers = [loaded({"x": torch.full((1, 4), float(step))})["output0"] for step in range(10)]
    assert [answer[0, 0] for answer in answers] == [2 * step + 1 for step in range(10)]
    assert (device.replays > 10 - RECURRENCES) == switched_on
    replays = device.replays
    loaded.runner.trim()
    loaded({"x": torch.ones(1, 4)})
    assert device.replays == replays
