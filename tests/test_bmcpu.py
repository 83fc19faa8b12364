"""The executor that runs ops without a server."""

import multiprocessing

import numpy as np
import pytest
import torch

from benchmarks.bmcpu.workloads import WORKLOADS
from tensorpier.protocol.errors import Cause
from tensorpier_server import bmcpu
from tests.ops.calls import refused
from tests.ops.vector_cases import load_cases


def test_the_life_cycle():
    executor = bmcpu.init()
    assert executor.reshape("topk", [(2, 6)], {"k": 5}) == [(2, 5), (2, 5)]
    assert executor.dtype(17, [np.float32], bytes(12), extras={"num_outputs": 1}) == [np.int32]
    assert executor.process("topk", [[1.0, 9.0, 3.0]], {"k": np.int64(2)})[1].tolist() == [1, 2]
    assert len(executor.ops()) == 60
    executor.uninit()
    executor.uninit()
    with refused(Cause.BAD_REQUEST, "ended by uninit"):
        executor.process("topk", [[1.0]])
    assert bmcpu.__all__ == ["Executor", "init"]


def test_inputs_are_anything_array_like():
    x = np.float32([3, 1, 2])
    with bmcpu.init() as executor:
        for given in (torch.tensor(x), x.astype(">f4"), x.tolist(), np.repeat(x, 2)[::2]):
            np.testing.assert_array_equal(executor.process("topk", [given], {"k": 2})[0], x[[0, 2]], strict=True)
        with refused(Cause.BAD_REQUEST, "must be a list of arrays"):
            executor.process("topk", x)
        with refused(Cause.TOO_LARGE, "over the limit"):
            executor.process("gather", [np.zeros((1, 2**20)), np.zeros(2**20, int)])


def test_threads_share_an_executor(threads):
    cases = load_cases() * 3
    with bmcpu.init() as executor:
        results = threads.map(
            lambda case: executor.process(case.number, case.inputs, case.struct, extras=case.extras), cases
        )
        for case, outputs in zip(cases, results, strict=True):
            case.check(outputs)


@pytest.mark.parametrize("op", WORKLOADS)
def test_a_model_sized_result_is_the_same_on_any_number_of_threads(threads, op):
    params, inputs = WORKLOADS[op]()
    results = threads.map(lambda count: bmcpu.init(threads=count).process(op, inputs, params), [1, 2, 5])
    first, *others = [[output.tobytes() for output in outputs] for outputs in results]
    assert all(first)
    assert all(other == first for other in others)


def _sum_of_sines(_):
    params, inputs = WORKLOADS["unary"]()
    return bmcpu.init(threads=2).process("unary", inputs, params)[0].sum()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_can_run_ops():
    due = _sum_of_sines(None)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(_sum_of_sines, [None]).get(60) == [due]


def test_a_results_memory_is_reused_only_once_no_view_of_it_lives():
    with bmcpu.init() as executor:

        def copy_of(value):
            return executor.process("debug", [np.full((4, 100_000), value)])[0]

        row = copy_of(1)[0][:5]
        address, other = row.ctypes.data, copy_of(2)
        assert row.tolist() == [1] * 5
        del row
        assert copy_of(3).ctypes.data == address
    assert (other == 2).all()
