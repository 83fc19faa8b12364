"""What every op promises, whatever it computes."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensorpier.protocol.errors import Cause, OdlaError
from tests.ops.calls import OPS, refused, run
from tests.ops.vector_cases import load_cases

CASES = load_cases()
FULLEST_CASES = [max((case for case in CASES if case.op == op.name), key=lambda case: len(case.inputs)) for op in OPS]
REFUSALS = {Cause.BAD_REQUEST, Cause.BAD_SHAPE, Cause.BAD_DTYPE}


def calls_on(case, inputs):
    op = OPS.find(case.op)
    params = op.parse_params(case.params)
    return {
        "reshape": lambda: op.reshape([array.shape for array in inputs], params),
        "dtype": lambda: op.dtype([array.dtype for array in inputs], params),
        "check": lambda: op.check(inputs, params),
        "process": lambda: op.process(inputs, params),
    }


@pytest.mark.parametrize("case", FULLEST_CASES, ids=repr)
@pytest.mark.parametrize("call", ["reshape", "dtype", "check", "process"])
def test_each_call_counts_its_inputs(case, call):
    for inputs in ([], [*case.inputs, case.inputs[0]]):
        with refused(Cause.BAD_REQUEST, f"but {len(inputs)} came"):
            calls_on(case, inputs)[call]()


@pytest.mark.parametrize("case", FULLEST_CASES, ids=repr)
@pytest.mark.parametrize("call", ["dtype", "check", "process"])
def test_each_call_that_sees_dtypes_checks_them(case, call):
    with refused(Cause.BAD_DTYPE, "but COMPLEX64 came"):
        calls_on(case, [*case.inputs[:-1], case.inputs[-1].astype(np.complex64)])[call]()


@pytest.mark.parametrize("case", FULLEST_CASES, ids=repr)
@pytest.mark.parametrize("call", ["reshape", "check", "process"])
def test_each_call_that_sees_shapes_checks_them(case, call):
    with refused(Cause.BAD_SHAPE, f"{case.op}: input"):
        calls_on(case, [np.zeros((), np.float32), *case.inputs[1:]])[call]()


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


@st.composite
def spoiled(draw, array):
    """The array as it is, with extreme values in it, or empty with any sizes beside the zero."""
    way = draw(st.sampled_from(["intact", "values", "values", "empty"]))
    if way == "empty" and array.ndim:
        shape = [draw(st.sampled_from([size, size, 2**20, 2**31 - 1])) for size in array.shape]
        shape[draw(st.integers(0, array.ndim - 1))] = 0
        return np.empty(shape, array.dtype) if math.prod(filter(None, shape)) < 2**55 else array
    if way == "values" and array.size:
        dtypes = ["f2", "f4", "f8"] if array.dtype.kind == "f" else ["i1", "i4", "i8", "u8"]
        array = array.astype(draw(st.sampled_from(dtypes)))
        for position in draw(st.lists(st.integers(0, array.size - 1), max_size=6)):
            array.flat[position] = draw(arrays.from_dtype(array.dtype))
    return array


@pytest.mark.parametrize("op", list(OPS), ids=lambda op: op.name)
@given(data=st.data())
def test_hostile_inputs_give_a_refusal_or_a_result(op, data):
    case = data.draw(st.sampled_from([case for case in CASES if case.op == op.name]))
    inputs = [data.draw(spoiled(array)) for array in case.inputs]
    try:
        if op.check(inputs, op.parse_params(case.params)) < 1 << 22:
            assert len(run(op.name, inputs, **case.params)) == len(case.outputs)
    except OdlaError as refusal:
        assert refusal.cause in REFUSALS
        assert str(refusal).startswith(f"{op.name}: ")
