"""onnxruntime as the judge of what a graph really does."""

import itertools

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

REJECTED = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)


def load(model, *, optimize=True):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def make_requests(model, row_counts, free_sizes):
    """Random requests. The free dimensions after each input's first take `free_sizes` in turn, whatever their names."""
    generator = np.random.default_rng(0)

    def tensor(declared, rows, sizes):
        dims = [dim.dim_value or next(sizes) for dim in declared.shape.dim[1:]]
        if declared.elem_type == TensorProto.FLOAT:
            return generator.normal(size=(rows, *dims)).astype(np.float32)
        return generator.integers(0, 2, size=(rows, *dims)).astype(helper.tensor_dtype_to_np_dtype(declared.elem_type))

    def request(rows):
        sizes = itertools.cycle(free_sizes)
        return {declared.name: tensor(declared.type.tensor_type, rows, sizes) for declared in inputs}

    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [declared for declared in model.graph.input if declared.name not in weights]
    return [request(rows) for rows in row_counts]


def batch_of(requests):
    return {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_batched_equals_alone(session, requests, batched_outputs):
    ends = np.cumsum([len(next(iter(request.values()))) for request in requests])
    assert [len(output) for output in batched_outputs] == [ends[-1]] * len(batched_outputs)
    shares = zip(*(np.split(output, ends[:-1]) for output in batched_outputs), strict=True)
    for request, share in zip(requests, shares, strict=True):
        for actual, expected in zip(share, session.run(None, request), strict=True):
            assert_close(actual, expected)
