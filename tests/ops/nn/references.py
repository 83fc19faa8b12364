"""Comparing device ops with torch in float64, and the backends with each other."""

import warnings

import ml_dtypes
import numpy as np
import torch

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.devices.torch_types import FROM_TORCH, TO_TORCH
from tensorpier_server.ops.nn import on_torch
from tensorpier_server.ops.run_context import RunContext
from tests.ops import spoiling
from tests.ops.calls import loaded, run, used_memory

FLOAT_TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
REFUSALS = {Cause.BAD_REQUEST, Cause.BAD_SHAPE, Cause.BAD_DTYPE, Cause.BAD_STRIDES}


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def double(array):
    return torch.from_numpy(np.array(array, np.float64))


def assert_rounded_once(got, exact, dtype=np.float32, slack=1e-5):
    """Half a unit in the type's last place, and `slack` for the sums in FP32 before that."""
    assert (got.dtype, got.shape) == (np.dtype(dtype), tuple(exact.shape))
    half_unit = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(got.astype(np.float64), np.asarray(exact), rtol=half_unit + 1e-6, atol=slack)


def run_on_torch(name, inputs, context=None, **named):
    op = loaded(name)
    params = op.parse_params(named)
    op.check(inputs, params)
    tensors = [_tensor(array) for array in inputs]
    outputs = on_torch.process(op, tensors, params, context or RunContext())
    assert all(output.is_contiguous() for output in outputs)
    given = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}
    assert not given & {output.untyped_storage().data_ptr() for output in outputs}
    for declared, tensor, array in zip(op.definition.inputs, tensors, inputs, strict=False):
        assert declared.modified or _array(tensor).tobytes() == array.tobytes()
    return [_array(output) for output in outputs]


def check_hostile_calls(name, inputs, params, calls=200):
    """Each spoiled call gets the same refusal from both backends, or like results."""
    op, results = loaded(name), 0
    for seed in range(calls):
        spoiled, named = _spoiled(np.random.default_rng(seed), op.schema(), inputs, params)
        try:
            results += _compare_backends(op, spoiled, named)
        except BaseException as failure:
            failure.add_note(f"seed {seed}: {[(array.dtype.name, array.shape) for array in spoiled]} {named}")
            raise
    assert results > calls // 10, "too few calls got as far as the kernel"


def _spoiled(rng, schema, inputs, params):
    with warnings.catch_warnings(action="ignore"):
        for way in rng.random(rng.integers(1, 3)):
            if way < 0.3:
                inputs = spoiling.spoil_one_input(rng, inputs)
            elif way < 0.7:
                inputs = spoiling.spoil_shapes_together(rng, inputs)
            else:
                params = spoiling.spoil_params(rng, schema, params)
    return inputs, params


def _compare_backends(op, inputs, params):
    size = _outcome(lambda: op.check(inputs, op.parse_params(params)))
    if isinstance(size, Cause) or size > 1 << 20:
        return False
    ours = _outcome(lambda: run(op.name, inputs, None, RunContext(2, allocate=used_memory(0x5B)), **params))
    theirs = _outcome(lambda: run_on_torch(op.name, inputs, **params))
    if isinstance(ours, Cause) or isinstance(theirs, Cause):
        assert ours is theirs
        return False
    # Beside huge numbers, the order of operations decides what overflows or cancels.
    numbers = [*inputs, *(np.array(value) for value in params.values() if isinstance(value, float))]
    modest = all((np.abs(array.astype(np.float64)) <= 10).all() for array in numbers)
    for one, other in zip(ours, theirs, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if modest:
            tolerance = 1e-2 if one.itemsize == 2 else 1e-4
            np.testing.assert_allclose(one.astype(np.float64), other.astype(np.float64), rtol=tolerance, atol=1e-4)
    return True


def _outcome(call):
    try:
        return call()
    except OdlaError as refusal:
        if refusal.cause not in REFUSALS:
            raise
        return refusal.cause


def _tensor(array):
    tensor = torch.empty(array.shape, dtype=TO_TORCH[array.dtype])
    _array(tensor)[...] = array
    return tensor


def _array(tensor):
    """Shares a contiguous tensor's memory."""
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.numpy().view(FROM_TORCH[tensor.dtype])
