"""The resident tensors inside a worker."""

import gc
import math
import weakref

import numpy as np
import pytest

from tensorpier_server.devices.driver import NumpyStream
from tensorpier_server.ipc.arena import SHARED_BYTES, Arena, ArenaReader, create_file
from tensorpier_server.ipc.bindings import BindingSpec, BoundInput, Drop, Keep
from tensorpier_server.ipc.tensors import unpack
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.worker.backups import Backups
from tensorpier_server.worker.store import RunBindings, WorkerStore

FP32, Y = np.dtype(np.float32), (1, "y")


class Accelerator(NumpyStream):
    asynchronous = True

    def on_download(self):
        pass

    def download(self, tensor, allocate):
        array = allocate(tensor.shape, tensor.dtype)
        array[...] = tensor
        self.on_download()
        return array


class Worker:
    def __init__(self, stream, backup_room=2**30):
        self.store, self.stream, self.backup_room, self.reports = WorkerStore(), stream, backup_room, []
        self.arena = Arena(descriptor := create_file())
        self.reader = ArenaReader(descriptor)
        self.backups = Backups(self.store, stream, self.arena, self.reports.append)

    def begin(self, inputs=(), keep_under=1, returned=()):
        spec = BindingSpec(dict(inputs), 0, Keep.ALL, keep_under, frozenset(returned), self.backup_room)
        return RunBindings(self.store, spec, self.stream, self.arena)

    def keep(self, results, run=None, succeeded=True):
        run = run or self.begin()
        rest = run.keep(results, Scope(Interrupt(), np.empty, run.prepacked))
        return rest, run.end(succeeded)

    def write(self, value):
        run = self.begin({"x": BoundInput(Y, False, True, True)})
        run.tensor("x", np.empty(0))[...] = value
        return run

    def back_up(self):
        self.backups.copy_those_unchanged_since(math.inf)
        return [(each.key, each.version, set(unpack(each.data, self.reader).tolist())) for each in self.reports]


@pytest.mark.parametrize("succeeded", [True, False])
def test_the_worker_keeps_only_the_results_that_the_server_is_told_of_and_does_not_copy_them(succeeded):
    worker = Worker(NumpyStream())
    alive = weakref.ref(result := worker.arena.empty((SHARED_BYTES,), FP32))
    _, report = worker.keep({"y": result}, succeeded=succeeded)
    del result
    gc.collect()
    assert ("y" in report.kept, alive() is not None) == (succeeded, succeeded)


def test_no_result_shares_memory_with_a_resident_tensor():
    worker = Worker(NumpyStream())
    result = worker.arena.copy(np.zeros(SHARED_BYTES, FP32))
    worker.keep({"y": result, "twin": result.reshape(2, -1)})
    run = worker.begin({"x": BoundInput(Y, False, False, True)}, keep_under=2, returned=["sent"])
    x = run.tensor("x", np.empty(0))
    rest, _ = worker.keep({"view": x[:], "sent": x[:]}, run)
    worker.write(1).end(True)
    assert [entry.tensor.any() for entry in worker.store.entries.values()] == [True, False, False]
    assert not rest["sent"].any()


@pytest.mark.parametrize("length", [3, 3_000_000])
def test_an_accelerators_tensor_is_backed_up_once_for_each_change_and_never_during_one(length):
    worker = Worker(Accelerator())
    _, report = worker.keep({"y": np.ones(length, FP32)})
    assert report.backups == [(Y, 0, None)]
    assert worker.back_up() == worker.back_up() == [(Y, 0, {1})]
    worker.reports.clear()
    assert worker.write(2).end(True).backups == [(Y, 1, None)]
    run = worker.write(3)
    assert worker.back_up() == []
    run.end(True)
    assert worker.back_up() == [(Y, 2, {3})]


def test_a_copy_during_which_the_tensor_changed_is_not_reported():
    worker = Worker(Accelerator())
    worker.keep({"y": np.ones(3_000_000, FP32)})
    worker.stream.on_download = lambda: worker.write(2).end(True)
    assert worker.back_up() == []


def test_backups_stay_within_their_room():
    worker = Worker(Accelerator(), backup_room=100)
    worker.keep({"large": np.ones(20, FP32), "y": np.ones(10, FP32)})
    assert worker.back_up() == worker.back_up() == [(Y, 0, {1})]
    worker.store.drop(Drop(Y))
    assert worker.back_up()[1:] == [((1, "large"), 0, {1})]
