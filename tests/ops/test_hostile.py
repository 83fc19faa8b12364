"""Hostile calls get a typed refusal or a result. A kernel that leaves a tensor raises IndexError here."""

import os
import threading
import warnings
from dataclasses import replace

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.ops.run_context import RunContext
from tests.ops import spoiling
from tests.ops.calls import OPS, loaded, memory_under, run, used_memory
from tests.ops.vector_cases import load_cases

CALLS_PER_OP = int(os.environ.get("HOSTILE_CALLS", "120"))
REFUSALS = {Cause.BAD_REQUEST, Cause.BAD_SHAPE, Cause.BAD_DTYPE, Cause.TOO_LARGE}
HANG_SECONDS = 20


def hostile_call(rng, op, cases):
    case = spoiling.pick(rng, cases)
    inputs, params, struct = case.inputs, case.params, None
    with warnings.catch_warnings(action="ignore"):
        for _ in range(rng.integers(1, 4)):
            way = rng.random()
            if way < 0.4:
                inputs = spoiling.spoil_one_input(rng, inputs)
            elif way < 0.6:
                inputs = spoiling.spoil_shapes_together(rng, inputs)
            elif way < 0.85:
                params = spoiling.spoil_params(rng, op.schema(), params)
            else:
                struct = spoiling.spoil_struct(rng, struct or case.struct)
    return inputs, (params if struct is None else case.extras), struct


def outcome(call):
    try:
        return call()
    except OdlaError as refusal:
        if refusal.cause not in REFUSALS:
            raise
        return None


def check_call(op, inputs, params, struct):
    parsed = outcome(lambda: op.parse_params(params, struct))
    if parsed is None:
        return False
    outcome(lambda: op.reshape([array.shape for array in inputs], parsed))
    outcome(lambda: op.dtype([array.dtype for array in inputs], parsed))
    context = RunContext(threads=2, max_result_bytes=4 << 20, allocate=used_memory(0x5B))
    watchdog = threading.Timer(HANG_SECONDS, context.stop)
    watchdog.start()
    try:
        if (outcome(lambda: op.check(inputs, parsed)) or 0) > context.max_result_bytes:
            return False
        first = outcome(lambda: run(op.name, inputs, struct, context, **params))
    finally:
        watchdog.cancel()
    if first is not None and getattr(parsed, "seed", None) != 0:
        again = run(op.name, inputs, struct, replace(context, allocate=used_memory(0), allocated_bytes=0), **params)
        assert [each.tobytes() for each in first] == [each.tobytes() for each in again], "an element was not written"
    return first is not None


@pytest.mark.parametrize("name", [op.name for op in OPS])
def test_a_hostile_call_gets_a_refusal_or_a_result(name):
    op, cases, results = loaded(name), [case for case in load_cases() if case.op == name], 0
    with memory_under(200):
        for seed in range(CALLS_PER_OP):
            inputs, params, struct = hostile_call(np.random.default_rng([seed, op.number]), op, cases)
            try:
                results += check_call(op, inputs, params, struct)
            except BaseException as failure:
                tensors = [(array.dtype.name, array.shape) for array in inputs]
                failure.add_note(f"seed {seed}: {tensors} {params} {struct and struct.hex()}")
                raise
    assert results > CALLS_PER_OP // 20, "too few calls got as far as the kernel"
