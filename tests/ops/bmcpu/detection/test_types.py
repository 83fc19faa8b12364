import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.bmcpu.detection import DEFINITIONS
from tensorpier_server.ops.operands import REALS
from tests.ops.calls import OPS, refused, run
from tests.ops.vector_cases import load_cases

NAMES = {definition.name for definition in DEFINITIONS if any(each.accepts is REALS for each in definition.inputs)}
CASES = list({case.op: case for case in load_cases() if case.op in NAMES}.values())


def with_reals_as(dtype, case):
    op = OPS.find(case.op)
    declared = op.definition.inputs_for(len(case.inputs), op.parse_params(case.params))
    return [
        np.ceil(array).astype(dtype) if each.accepts is REALS else array
        for each, array in zip(declared, case.inputs, strict=True)
    ]


@pytest.mark.parametrize("case", CASES, ids=repr)
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int64])
def test_any_real_type_gives_what_float32_does(case, dtype):
    outputs, due = (run(case.op, with_reals_as(each, case), **case.params) for each in (dtype, np.float32))
    assert [(got.dtype, got.tolist()) for got in outputs] == [(np.float32, each.tolist()) for each in due]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_bools_are_refused(case):
    with refused(Cause.BAD_DTYPE, "must hold floats or integers, but BOOL came"):
        run(case.op, with_reals_as(bool, case), **case.params)
