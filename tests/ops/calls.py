"""Calling ops in tests, with the promises that every op makes checked on every call."""

import tracemalloc
import warnings
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.cache import KernelCache, default_folder
from tensorpier_server.ops.registry import bmcpu_ops, builtin_ops
from tensorpier_server.ops.run_context import RunContext

OPS, ALL_OPS = bmcpu_ops(), builtin_ops()
CACHE = KernelCache(default_folder())


def loaded(name):
    op = ALL_OPS.find(name)
    op.load(CACHE)
    return op


def used_memory(byte):
    """An allocator whose memory holds what an earlier caller left, so that an unwritten element shows."""

    def allocate(shape, dtype):
        array = np.empty(shape, dtype)
        if not dtype.hasobject:
            array.reshape(-1).view(np.uint8).fill(byte)
        return array

    return allocate


def run(name, inputs, struct=None, context=None, **named):
    op = loaded(name)
    params = op.parse_params(named, struct)
    inputs = [_read_only_and_unaligned(np.asarray(array)) for array in inputs]
    with warnings.catch_warnings(action="error"):
        op.check(inputs, params)
        outputs = op.process(inputs, params, context or RunContext(threads=2, allocate=used_memory(0x5B)))
    assert len(outputs) == len(set(op.output_names(len(inputs), params)))
    assert [output.dtype for output in outputs] == op.dtype([array.dtype for array in inputs], params)
    _check_shapes(op, inputs, params, [output.shape for output in outputs])
    for position, output in enumerate(outputs):
        assert isinstance(output, np.ndarray)
        assert output.flags.c_contiguous
        assert not any(np.may_share_memory(output, array) for array in [*inputs, *outputs[:position]])
    return outputs


def _check_shapes(op, inputs, params, shapes):
    with np.errstate(all="ignore"):
        assert op.definition.exact_shapes(inputs, params) in (None, shapes)
    # Where sizes come in tensors, reshape only repeats what the caller's params claim.
    if type(op.definition).exact_shapes is OpDefinition.exact_shapes:
        for shape, bound in zip(shapes, op.definition.reshape([array.shape for array in inputs], params), strict=True):
            assert all(size <= most for size, most in zip(shape, bound, strict=True))


def reshape(name, shapes, **named):
    op = ALL_OPS.find(name)
    return op.reshape(shapes, op.parse_params(named))


def check(name, inputs, **named):
    op = ALL_OPS.find(name)
    return op.check([np.asarray(array) for array in inputs], op.parse_params(named))


def process(name, inputs, context=None, **named):
    op = loaded(name)
    return op.process([np.asarray(array) for array in inputs], op.parse_params(named), context or RunContext())


@contextmanager
def refused(cause, text):
    with pytest.raises(OdlaError) as refusal:
        yield
    assert text in str(refusal.value)
    assert refusal.value.cause is cause


@contextmanager
def memory_under(megabytes):
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < megabytes << 20


def onnxruntime_node(op_type, inputs, output_type, **attributes):
    """The one output of a single ONNX node, from an implementation that shares nothing with ours."""
    feeds = {f"input{position}": np.asarray(array) for position, array in enumerate(inputs)}
    graph = helper.make_graph(
        [helper.make_node(op_type, list(feeds), ["output"], **attributes)],
        op_type,
        [_value_info(name, array.dtype) for name, array in feeds.items()],
        [_value_info("output", np.dtype(output_type))],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def zeros(*shape):
    return np.zeros(shape, np.float32)


def _value_info(name, dtype):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)


def _read_only_and_unaligned(array):
    if array.dtype.hasobject:
        return array
    return np.ndarray(array.shape, array.dtype, b"\0" + array.tobytes(), offset=1)
