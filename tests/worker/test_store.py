"""The resident tensors inside a worker."""

import gc
import weakref

import numpy as np
import pytest

from tensorpier_server.devices.driver import NumpyStream
from tensorpier_server.ipc.bindings import BindingSpec, Keep
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.worker.store import RunBindings, WorkerStore


@pytest.mark.parametrize("succeeded", [True, False])
def test_the_worker_keeps_only_the_results_that_the_server_is_told_of(succeeded):
    store = WorkerStore()
    bindings = RunBindings(store, BindingSpec({}, 0, Keep.ALL, 1, frozenset()), NumpyStream())
    alive = weakref.ref(result := np.zeros(3))
    bindings.keep({"y": result}, Scope(Interrupt(), np.empty, bindings.prepacked))
    report = bindings.end(succeeded)
    del result, bindings
    gc.collect()
    assert ("y" in report.kept, alive() is not None) == (succeeded, succeeded)
