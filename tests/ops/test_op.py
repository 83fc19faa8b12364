"""What every op promises, whatever it computes."""

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.run_context import RunContext
from tests.ops.calls import OPS, loaded, refused
from tests.ops.vector_cases import load_cases

CASES = load_cases()
FULLEST_CASES = [max((case for case in CASES if case.op == op.name), key=lambda case: len(case.inputs)) for op in OPS]


def calls_on(case, inputs):
    op = loaded(case.op)
    params = op.parse_params(case.params)
    return {
        "reshape": lambda: op.reshape([array.shape for array in inputs], params),
        "dtype": lambda: op.dtype([array.dtype for array in inputs], params),
        "check": lambda: op.check(inputs, params),
        "process": lambda: op.process(inputs, params, RunContext()),
    }


@pytest.mark.parametrize("case", FULLEST_CASES, ids=repr)
def test_each_call_counts_its_inputs(case):
    for inputs in ([], case.inputs * 99):
        for call in calls_on(case, inputs).values():
            with refused(Cause.BAD_REQUEST, f"but {len(inputs)} came"):
                call()


@pytest.mark.parametrize("call", ["dtype", "check", "process"])
def test_each_call_that_sees_dtypes_checks_them(call):
    case = next(case for case in CASES if case.op == "topk")
    with refused(Cause.BAD_DTYPE, "topk: input x must hold floats or integers, but COMPLEX64 came"):
        calls_on(case, [case.inputs[0].astype(np.complex64)])[call]()


@pytest.mark.parametrize("call", ["reshape", "check", "process"])
def test_each_call_that_sees_shapes_checks_them(call):
    case = next(case for case in CASES if case.op == "topk")
    with refused(Cause.BAD_SHAPE, "topk: input x"):
        calls_on(case, [np.zeros((), np.float32)])[call]()


@pytest.mark.parametrize("shape", [(-1, 3), (2**60, 0), (1,) * 33])
def test_reshape_refuses_a_shape_that_no_tensor_has(shape):
    op = OPS.find("topk")
    with refused(Cause.BAD_SHAPE, "topk: input x"):
        op.reshape([shape], op.parse_params({}))


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_reshape_bounds_the_outputs(case):
    for bound, output in zip(calls_on(case, case.inputs)["reshape"](), case.outputs, strict=True):
        assert all(size <= most for size, most in zip(output.shape, bound, strict=True))


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_inputs_are_left_alone_and_may_have_any_strides(case):
    inputs = [array.copy(order="F") for array in case.inputs]
    case.check(calls_on(case, inputs)["process"]())
    assert [array.tobytes() for array in inputs] == [array.tobytes() for array in case.inputs]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_numpys_default_types_give_the_same_values(case):
    inputs = [
        array.astype({"float32": float, "int32": int}.get(array.dtype.name, array.dtype)) for array in case.inputs
    ]
    op = loaded(case.op)
    outputs = op.process(inputs, op.parse_params(case.extras, case.struct), RunContext())
    case.check([got.astype(due.dtype) for got, due in zip(outputs, case.outputs, strict=True)])
