"""A bad token id through a real server: it names the input, and costs the rest of its batch nothing."""

import numpy as np
import pytest

from tensorpier import OdlaError, OdlaStatus
from tests.support import onnx_models
from tests.support.onnx_models import TABLE
from tests.support.server import Server


def check_a_batch_with_a_bad_id(server, threads):
    with server.client("http") as client:
        for _ in range(3):  # a model is batched once its cost is known
            client.infer("lookup", {"ids": np.array([1])})

    def call(ids):
        with server.client("http") as client:
            return client.infer("lookup", {"ids": np.array(ids)})["vectors"]

    restarts = server.status()["worker_restarts"]
    with server.device_held():
        first, bad, last = (threads.submit(call, ids) for ids in ([1, 2], [3, 10], [-1]))
        server.wait_for_queue(3)
    np.testing.assert_array_equal(first.result(), TABLE[[1, 2]])
    np.testing.assert_array_equal(last.result(), TABLE[[9]])
    with pytest.raises(OdlaError, match="input 'ids' gives a Gather node the index 10,") as raised:
        bad.result()
    assert raised.value.status is OdlaStatus.INVALID_PARAM
    assert server.status()["worker_restarts"] == restarts


def test_on_the_cpu(server, threads):
    check_a_batch_with_a_bad_id(server, threads)


@pytest.mark.slow
def test_where_the_flag_is_read_after_the_run(tmp_path, threads):
    onnx_models.save(onnx_models.lookup(), tmp_path / "lookup.onnx")
    onnx_models.save(onnx_models.spin(), tmp_path / "spin.onnx")
    with Server("--models", tmp_path, "--device", "torch-cpu", "--no-short-lane") as server:
        check_a_batch_with_a_bad_id(server, threads)
