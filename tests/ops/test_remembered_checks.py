"""An op remembers the shapes and types that have passed its checks, which must not let anything else through."""

import numpy as np
import pytest

from tensorpier import OdlaError
from tensorpier_server.ops.registry import builtin_ops

X = np.zeros((2, 6), np.float32)


@pytest.fixture
def topk():
    return builtin_ops().find("topk")


def test_other_shapes_types_and_params_are_checked_afresh(topk):
    four, five = topk.parse_params({"k": 4}), topk.parse_params({"k": 5})
    assert [topk.check([X], params) for params in (four, four, five)] == [64, 64, 80]
    assert topk.check([X.astype(np.float64)], four) == 96
    for wrong in (X[:, :3], X.astype(bool)):
        with pytest.raises(OdlaError, match=r"^topk: "):
            topk.check([wrong], four)


def test_a_size_that_arrives_in_a_tensor_is_read_each_time(topk):
    params = topk.parse_params({})
    assert [topk.check([X, np.array(k)], params) for k in (1, 2)] == [16, 32]
    with pytest.raises(OdlaError, match="but 7 came"):
        topk.check([X, np.array(7)], params)
