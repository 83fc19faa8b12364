"""Loads that overlap, and the arenas that bound their runs."""

import contextlib
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pytest

from tensorpier_server.backends.onnx import arenas as onnx_arenas
from tests.support.onnx_models import fill, save

MIB = 2**20
RUN_MEMORY = 16 * MIB

# Where the arena is replaced under a loading session, this dies of a segmentation fault within seconds.
RACE = """
import sys, time, onnxruntime, numpy as np
from concurrent.futures import ThreadPoolExecutor
from tensorpier_server.backends.onnx.arenas import Arenas

arenas, until = Arenas(), time.monotonic() + 10
sys.setswitchinterval(0.0005)

def keep_loading(really):
    while time.monotonic() < until:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        with arenas.for_a_load(options, 100, 2**24):
            session = really and onnxruntime.InferenceSession(sys.argv[1], options)
        if session:
            shrinking = onnxruntime.RunOptions()
            shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            assert session.run(None, {"shape": np.array([3])}, shrinking)[0].tolist() == [0, 0, 0]

list(ThreadPoolExecutor(5).map(keep_loading, [True] * 4 + [False]))
"""


@pytest.fixture
def arenas():
    return onnx_arenas.Arenas()


def load(arenas, size):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    with arenas.for_a_load(options, size, RUN_MEMORY):
        return onnxruntime.InferenceSession(fill().SerializeToString(), options)


def slow_load(arenas):
    return arenas.for_a_load(onnxruntime.SessionOptions(), 0, RUN_MEMORY)


def assert_limit(session, limit):
    with pytest.raises(Exception, match="Available memory"):
        session.run(None, {"shape": np.array([(limit + MIB) // 4])})
    assert session.run(None, {"shape": np.array([(limit - MIB) // 4])})[0].nbytes == limit - MIB


def test_a_lone_load_gets_room_for_its_weights(arenas):
    assert_limit(load(arenas, 8 * MIB), RUN_MEMORY + 8 * MIB)


def test_a_small_model_joins_a_slow_load_in_its_arena(arenas):
    with slow_load(arenas):
        assert_limit(load(arenas, RUN_MEMORY // 8), RUN_MEMORY)


def test_a_large_model_waits_for_the_next_arena_and_holds_up_no_small_one(arenas, threads):
    with slow_load(arenas):
        large = threads.submit(load, arenas, 8 * MIB)
        with pytest.raises(TimeoutError):
            large.result(0.2)
        assert_limit(load(arenas, 100), RUN_MEMORY)
    assert_limit(large.result(), RUN_MEMORY + 8 * MIB)


def test_no_arena_is_registered_during_a_load(arenas, threads, monkeypatch):
    loading, at_registration = set(), []
    monkeypatch.setattr(onnx_arenas, "_register", lambda _: at_registration.append(len(loading)))

    def keep_loading(seed):
        for size in np.random.default_rng(seed).integers(0, 4 * MIB, 100).tolist():
            with contextlib.suppress(ValueError), arenas.for_a_load(onnxruntime.SessionOptions(), size, RUN_MEMORY):
                loading.add(seed)
                time.sleep(0.0005)
                loading.remove(seed)
                if size % 5 == 0:
                    raise ValueError("a load that fails")

    list(threads.map(keep_loading, range(6)))
    assert len(at_registration) > 10
    assert set(at_registration) == {0}


@pytest.mark.slow
def test_overlapping_loads_leave_the_heap_whole(tmp_path):
    save(fill(), tmp_path / "fill.onnx")
    race = subprocess.run([sys.executable, "-c", RACE, tmp_path / "fill.onnx"], capture_output=True, check=False)
    assert race.returncode == 0, race.stderr
