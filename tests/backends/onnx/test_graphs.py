"""What CUDA's provider gets: our stream, channels last and graphs. The CPU's provider stands in, with its habits."""

import gc
import logging
import threading

import numpy as np
import onnxruntime
import pytest
import torch

from tensorpier import OdlaStatus
from tensorpier_server.backends import background
from tensorpier_server.backends.cuda_graphs import RECURRENCES
from tensorpier_server.backends.onnx import graphs, providers
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.keyed_server import refusal
from tests.support.onnx_models import FLOAT, TABLE, model, node, value
from tests.support.onnx_runners import load_model, run
from tests.support.torch_models import TORCH_CPU


class Session(onnxruntime.InferenceSession):
    """As on CUDA, a graph belongs to the thread that captured it, and ignores any later binding."""

    fault = None

    def __init__(self, built, options, providers, **more):
        ((name, self.asked),) = providers
        self.graphs, self.replays, self.runs = {}, 0, 0
        if self.fault == "refused" and self.asked:
            raise RuntimeError("this session cannot do that")
        super().__init__(built, options, providers=[name], **more)
        self.made.append(self)

    def run(self, *arguments):
        wrong = self.fault == "wrong" and self.asked
        return [-each if wrong else each for each in super().run(*arguments)]

    def run_with_iobinding(self, binding, options):
        self.runs += 1
        assert options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
        if "enable_cuda_graph" in self.asked:
            key = options.get_run_config_entry("gpu_graph_id")
            if key in self.graphs and self.fault == "wrong":
                return
            self.replays += key in self.graphs
            thread, binding = self.graphs.setdefault(key, (threading.get_ident(), binding))
            assert thread == threading.get_ident()
        super().run_with_iobinding(binding, options)


@pytest.fixture(autouse=True)
def sessions(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    nvidia = providers._PROVIDERS["nvidia"]
    like_cuda = {"takes_stream": True, "convolution_options": nvidia.convolution_options}
    monkeypatch.setitem(providers._PROVIDERS, "cpu", providers._PROVIDERS["cpu"]._replace(**like_cuda))
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(Session, "made", [], raising=False)
    yield Session.made
    gc.collect()


def look_up(runner, *ids):
    np.testing.assert_array_equal(run(runner, ids=torch.tensor(ids))["vectors"], TABLE[list(ids)])


def warmed_up(folder, *row_counts, **options):
    runner = load_model(onnx_models.lookup(), folder, TORCH_CPU, **options)
    for rows in row_counts * RECURRENCES:
        look_up(runner, *range(rows))
    background.wait()
    return runner


def test_graphs_serve_every_lane_and_still_name_a_bad_index(sessions, tmp_path, threads):
    runner = warmed_up(tmp_path, 2, 9)
    plain, recording = sessions
    runs, replays = plain.runs, recording.replays
    batches = [np.random.default_rng(seed).integers(10, size=(2, 9, 10)[seed % 3]).tolist() for seed in range(30)]
    list(threads.map(lambda ids: look_up(runner, *ids), batches))
    assert "'ids' gives a Gather node the index 10" in refusal(OdlaStatus.INVALID_PARAM, look_up, runner, 1, 10)
    look_up(runner, 1, 9)
    assert (plain.runs, recording.replays, len(recording.graphs)) == (runs, replays + 32, 2)


@pytest.mark.parametrize("fault", ["refused", "wrong"])
def test_the_plain_session_serves_where_a_graph_fails(fault, sessions, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Session, "fault", fault)
    runner = warmed_up(tmp_path, 2)
    assert "has no CUDA graph" in caplog.text
    runs = sessions[0].runs
    look_up(runner, 7, 3)
    assert sessions[0].runs == runs + 1


def test_an_unloaded_model_gives_its_stream_back(tmp_path):
    free = graphs._free_streams.qsize()
    runner = warmed_up(tmp_path, 2)
    assert graphs._free_streams.qsize() == free - 1
    del runner
    assert graphs._free_streams.qsize() == free


def test_some_models_get_no_second_session(sessions, tmp_path, monkeypatch, caplog):
    warmed_up(tmp_path, 2, cuda_graphs=False)
    load_model(onnx_models.spin(), tmp_path, TORCH_CPU)
    load_model(onnx_models.weighty(1, 0), tmp_path, TORCH_CPU._replace(run_memory=2**22))
    monkeypatch.setattr(onnxruntime, "__version__", "1.24.2")
    warmed_up(tmp_path, 2)
    assert len(sessions) == 4
    assert all(reason in caplog.text for reason in ("control flow", "second copy", "1.32 or later"))


def test_a_run_is_ordered_both_ways_and_waits_for_nothing(tmp_path, monkeypatch):
    runner, order = warmed_up(tmp_path, cuda_graphs=False), []
    names = {runner.bound._stream: "session", torch.cpu.current_stream(): "lane"}
    monkeypatch.setattr(torch.cpu.Stream, "wait_stream", lambda one, other: order.append((names[one], names[other])))
    monkeypatch.setattr(torch.cpu.Event, "synchronize", lambda _: order.append("host waits"))
    look_up(runner, 1)
    assert order == [("session", "lane"), ("lane", "session"), ("session", "lane")]


@pytest.mark.parametrize("fault", [None, "refused", "wrong"])
def test_convolutions_run_channels_last_only_if_that_checks_out(fault, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Session, "fault", fault)
    free = ["batch", "channels", "height", "width"]
    built = model(
        [node("Conv", ["x", "w"], ["y"])], [value("x", FLOAT, free)], [value("y", FLOAT, None)], w=floats(2, 3, 1, 1)
    )
    runner = load_model(built, tmp_path, TORCH_CPU, cuda_graphs=False)
    assert runner.tuning == ({} if fault else {"prefer_nhwc": "1"})
    assert ("does not run in channels last" in caplog.text) == bool(fault)
    assert run(runner, x=torch.ones(1, 3, 1, 1))["y"].flatten().tolist() == [3, 12]
