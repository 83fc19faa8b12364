"""ONNX's own node tests: whatever ONNX Runtime passes in-process also passes through the server."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

from tensorpier import ElementType
from tests.support.server import Server
from tests.support.stock_client import StockClient

pytestmark = pytest.mark.slow


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def flattened(names, values):
    """Outputs as the server names them: a sequence's members are NAME.0 and so on, and an absent one is left out."""
    tensors = {}
    for name, value in zip(names, values, strict=True):
        if isinstance(value, list):
            tensors.update({f"{name}.{index}": np.asarray(plain(member)) for index, member in enumerate(value)})
        elif value is not None:
            tensors[name] = np.asarray(plain(value))
    return tensors


def texts(array):
    return [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]


class Case:
    def __init__(self, case):
        self.name, self.model, self._tolerances = case.name, case.model, {"rtol": case.rtol, "atol": case.atol}
        ((inputs, outputs),) = case.data_sets
        self.inputs = {spec.name: plain(value) for spec, value in zip(case.model.graph.input, inputs, strict=False)}
        self._output_names = [spec.name for spec in case.model.graph.output]
        self._expected = outputs

    def check(self, got):
        expected = flattened(self._output_names, self._expected)
        assert list(got) == list(expected)
        for name, due in expected.items():
            assert got[name].shape == due.shape
            if due.dtype.kind in "OU":
                assert texts(got[name]) == texts(due)
            else:
                assert got[name].dtype == due.dtype
                np.testing.assert_allclose(got[name].astype(np.float64), due.astype(np.float64), **self._tolerances)

    def passes_in_process(self):
        if not all(isinstance(value, np.ndarray) for value in self.inputs.values()):
            return False
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        try:
            session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
            self.check(flattened(self._output_names, session.run(None, self.inputs)))
        except Exception:
            return False
        return True


@pytest.fixture(scope="module")
def cases():
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        passing = [case for case in map(Case, collect_testcases()) if case.passes_in_process()]
    assert len(passing) > 1000
    return passing


@pytest.fixture(scope="module")
def server(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node-cases")
    for case in cases:
        onnx.save(case.model, folder / f"{case.name}.onnx")
    with Server("--models", folder, "--threads", 1) as running:
        yield running


def failures(cases, infer):
    failed = {}
    for case in cases:
        try:
            case.check(infer(case.name, case.inputs))
        except Exception as failure:
            failed[case.name] = str(failure)
    print(f"{len(cases) - len(failed)} of {len(cases)} cases passed")
    return failed


def test_through_the_sdk(cases, pier):
    assert failures(cases, pier.infer) == {}


def test_through_a_stock_client(cases, server, door):
    stock = StockClient(server, door)

    def infer(name, inputs):
        as_sent = {key: array.astype(ElementType.of(array.dtype).dtype) for key, array in inputs.items()}
        return stock.infer(name, as_sent)

    assert failures(cases, infer) == {}
