"""A small model gets threads only once its runs need them."""

import numpy as np
import pytest

from tensorpier import OdlaError
from tensorpier_server.backends import background
from tests.support import onnx_models
from tests.support.onnx_models import FLOAT, node, value
from tests.support.onnx_runners import CPU, load_model, run


def threads_of(runner):
    return runner._session.get_session_options().intra_op_num_threads


@pytest.mark.parametrize("torch_device", [None, "cpu"])
def test_a_small_model_gets_a_pool_after_a_long_run(tmp_path, torch_device):
    import torch

    def squared(size):
        x = np.eye(size, dtype=np.float32) * 2
        return np.asarray(run(runner, x=torch.from_numpy(x) if torch_device else x)["y"])

    square = onnx_models.model(
        [node("MatMul", ["x", "x"], ["y"])], [value("x", FLOAT, ["n", "n"])], [value("y", FLOAT, ["n", "n"])]
    )
    runner = load_model(square, tmp_path, CPU._replace(threads=3, torch_device=torch_device))
    assert threads_of(runner) == 1
    for _ in range(50):
        np.testing.assert_array_equal(squared(1024), np.eye(1024) * 4)
        background.wait()
        if threads_of(runner) == 3:
            break
    assert threads_of(runner) == 3
    assert squared(2).tolist() == [[4, 0], [0, 4]]


def test_a_large_model_has_one_from_the_start(tmp_path):
    nodes, weights = [node("MatMul", ["x", "w"], ["y"])], np.eye(1024, dtype=np.float32)
    large = onnx_models.model(nodes, [value("x", FLOAT, ["n", 1024])], [value("y", FLOAT, ["n", 1024])], w=weights)
    assert threads_of(load_model(large, tmp_path, CPU._replace(threads=3))) == 3


@pytest.mark.parametrize("torch_device", [None, "cpu"])
def test_its_guards_hold_in_the_session_with_a_pool(tmp_path, torch_device):
    import torch

    def look_up(index):
        return run(runner, ids=(torch.tensor if torch_device else np.array)([index]))["vectors"].tolist()

    runner = load_model(onnx_models.lookup(), tmp_path, CPU._replace(threads=3, torch_device=torch_device))
    runner._open_with_a_pool()
    assert (threads_of(runner), look_up(1)) == (3, [[4, 5, 6, 7]])
    with pytest.raises(OdlaError, match="input 'ids'"):
        look_up(10)
