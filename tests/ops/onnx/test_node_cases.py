"""ONNX's own node tests pass as single ops wherever they pass as models in plain ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from tensorpier import OdlaError
from tests.support.devices import require_onnx
from tests.support.onnx_cases import node_cases

pytestmark = pytest.mark.slow


def agree(case, results):
    """`results` has one for each output of the node."""
    for result, expected in zip(results, case.expected, strict=True):
        if expected is None:
            continue
        if expected.dtype.kind in "OU":
            texts = [[x.decode() if isinstance(x, bytes) else x for x in each.flat] for each in (result, expected)]
            same = texts[0] == texts[1] and result.shape == expected.shape
        else:
            wide = result.astype(np.float64), expected.astype(np.float64)
            alike = (result.shape, result.dtype) == (expected.shape, expected.dtype)
            same = alike and np.allclose(*wide, *case.tolerances, equal_nan=True)
        if not same:
            return False
    return True


def passes_as_a_model(case):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(case.model, options, ["CPUExecutionProvider"])
        results = iter(session.run(None, case.feed))
    except Exception:
        return False
    return agree(case, [None if each is None else next(results) for each in case.expected])


@pytest.fixture(scope="module")
def passing():
    # One that draws from ONNX Runtime's default seed passes only by luck.
    return [case for case in node_cases() if case.op != "onnx.Bernoulli" and passes_as_a_model(case)]


def test_they_pass_as_ops(passing, on_device, device):
    require_onnx(device)
    failed = {}
    for case in passing:
        try:
            if not agree(case, on_device.run_op(case.op, case.inputs, case.params)):
                failed[case.name] = "differs"
        except OdlaError as error:
            failed[case.name] = str(error)
    print(len(passing), *failed.items(), sep="\n")
    assert len(passing) > 1000
    assert not failed
