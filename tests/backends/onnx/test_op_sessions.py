"""How many sessions ONNX's ops make, and whose they are."""

import pickle

import numpy as np
import pytest

from tensorpier_server.backends.onnx.ops import runner
from tensorpier_server.backends.onnx.ops.cache import TenantCache
from tensorpier_server.registry.ops.onnx.parsing import parse
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.onnx_programs import Program, ProgramRun
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Scope


@pytest.fixture
def made(monkeypatch):
    """The operators of each session that is made."""

    def make(checked, *arguments):
        sessions.append([node.op for node in checked.program.nodes])
        return original(checked, *arguments)

    sessions, original = [], runner.ProgramSession
    monkeypatch.setattr(runner, "ProgramSession", make)
    return sessions


def caller(*steps):
    """Of a chain of ops, each of which also takes the first input if it is `binary`."""
    listed = [
        {"op": f"onnx.{op}", "inputs": [f"v{at}", "v0"][: 1 + binary], "outputs": [f"v{at + 1}"], "params": params}
        for at, (op, binary, params) in enumerate(steps)
    ]
    nodes, outputs = parse(
        "Graph", {"body": {"arguments": ["v0"], "steps": listed, "outputs": [f"v{len(steps)}"]}}, ["x"]
    )
    programs, pickled = (
        runner.ProgramRunner(Device("cpu", "cpu", 2, 2**30, 2**28), 2**28),
        pickle.dumps(Program(nodes, {}, outputs)),
    )

    def call(x, tenant=0):
        scope = Scope(Interrupt(), np.empty, PrepackCache())
        return programs.run({"x": x}, outputs, ProgramRun(tenant, pickled), scope)[outputs[0]]

    return call


def test_one_session_serves_all_small_sizes_and_one_all_large_ones_of_one_tenant(made):
    call = caller(*[("Add", True, {})] * 50)
    for size, sessions in ((1, 1), (0, 1), (9, 1), (2**17, 2), (2**17 + 1, 2), (4, 2)):
        np.testing.assert_array_equal(call(x := np.arange(size, dtype=np.float32)), 51 * x)
        assert made == [["Add"] * 50] * sessions
    call(x, tenant=1)
    assert len(made) == 3


def test_a_graph_is_cut_before_a_kernel_whose_shapes_only_a_run_tells(made):
    pool = "MaxPool", False, {"kernel_shape": [2]}
    found = ("NonZero", False, {}), ("Cast", False, {"to": 1}), ("Unsqueeze", True, {})
    assert caller(("Neg", False, {}), pool)(np.float32([[[1, 2, 3]]])).tolist() == [[[-1, -2]]]
    assert caller(*found, ("MaxPool", False, {"kernel_shape": [1]}))(np.int64([1])).tolist() == [[[0]]]
    assert made == [["Neg", "MaxPool"], ["NonZero", "Cast", "Unsqueeze"], ["MaxPool"]]


def test_a_flood_of_one_tenants_entries_displaces_only_its_own():
    cache = TenantCache(10)
    cache.put(1, "key", "light", 3)
    displaced = [value for number in range(20) for value in cache.put(2, number, number, 2)]
    assert displaced == list(range(17))
    assert (cache.get(1, "key"), cache.get(2, "key")) == ("light", None)
