import pytest

from tests.ops.calls import OPS, run
from tests.ops.vector_cases import load_cases

CASES = load_cases()


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_by_name(case):
    case.check(run(case.op, case.inputs, **case.params))


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_by_number_and_struct(case):
    case.check(run(str(case.number), case.inputs, case.struct, **case.extras))


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_the_struct_says_what_the_names_say(case):
    op = OPS.find(case.op)
    assert op.parse_params(case.extras, case.struct) == op.parse_params(case.params)
    assert op.schema()["struct_size"] == len(case.struct)


def test_every_op_has_vectors():
    assert {case.op for case in CASES} == {op.name for op in OPS}
