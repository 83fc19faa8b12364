import struct

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server import bmcpu
from tensorpier_server.ops.user import exp
from tests.ops.calls import refused
from tests.support import plugins

X = np.float32([-2, 0, 3])


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    files = plugins.write(tmp_path_factory.mktemp("plugins"), plugins.SOURCES)
    with bmcpu.init(user_ops=["exp", *files]) as executor:
        yield executor


@pytest.mark.parametrize("source", ["exp", exp.__file__, exp.__name__, "tensorpier_server.ops.user:exp"])
def test_a_source_is_an_entry_point_a_file_a_module_or_an_object(source):
    [y] = bmcpu.init(user_ops=source).process("exp", [X])
    np.testing.assert_allclose(y, np.exp(X), rtol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 1, 3, 1, 2)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
def test_exp_works_at_any_rank_by_name_and_by_number(executor, shape, dtype):
    x = np.random.default_rng(0).normal(0, 2, shape).astype(dtype)
    block, named = struct.pack("<iff", 0, 0.5, 3), {"inner_scale": 0.5, "outer_scale": 3}
    for op, params in [("exp", named), ("EXP", block), (3, block), ("user_defined", {"op_type": 0, **named})]:
        [y] = executor.process(op, [x], params)
        np.testing.assert_allclose(y, 3 * np.exp(0.5 * x.astype(float)), rtol=1e-6)
        assert [y.shape] == executor.reshape(op, [shape], params) == [shape]
        assert [y.dtype] == executor.dtype(op, [dtype], params) == [np.float32]


def test_params_lie_as_in_a_c_struct(executor):
    [schema] = [schema for schema in executor.ops() if schema["name"] == "clip"]
    offsets = {param["name"]: param["offset"] for param in schema["params"]}
    assert offsets == {"op_type": 0, "limits": 4, "negate": 12, "tag": 16, "side": 24}
    assert (schema["summary"], schema["sub_op"], schema["struct_size"]) == ("Clips every input.", 7, 32)
    assert schema["params"][1]["summary"] == "Lowest and highest."
    by_struct = executor.process(3, [X, X[:1]], struct.pack("@iff?qi", 7, -1, 1, True, 2**40, 1))
    by_name = executor.process("clip", [X, X[:1]], {"limits": [-1, 1], "negate": True, "side": "upper"})
    assert [y.tolist() for y in by_struct] == [y.tolist() for y in by_name] == [[1, 0, -3], [1]]


def test_a_block_may_be_longer_or_shorter_than_the_params(executor):
    assert executor.process(3, [X], struct.pack("<iff", 0, 0, 2) + b"\xff" * 99)[0].tolist() == [2, 2, 2]
    assert executor.process(3, [X], struct.pack("<if", 0, 1))[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("op", "inputs", "params", "cause", "text"),
    [
        (3, [X], b"\0\0\0", Cause.BAD_REQUEST, "4-byte sub-op number, but 3 bytes came"),
        (3, [X], {}, Cause.BAD_REQUEST, "needs a sub-op number in param op_type"),
        (3, [X], {"op_type": 9}, Cause.UNKNOWN_OP, "number 9; the operator has loaded exp (0), clip (7)"),
        ("exp", [X], b"\7\0\0\0", Cause.BAD_REQUEST, "op_type must be an integer from 0 to 0"),
        ("exp", [X], {"scale": 1}, Cause.BAD_REQUEST, "unknown param 'scale'"),
        ("exp", [X, X], {}, Cause.BAD_REQUEST, "exp: takes one input, but 2 came"),
        ("exp", [X > 0], {}, Cause.BAD_DTYPE, "exp: takes floats or integers, but bool came"),
        ("clip", [X], {}, Cause.BAD_REQUEST, "required params are missing: limits"),
        ("clip", [X], {"limits": [1, 0]}, Cause.BAD_REQUEST, "clip: the limits are in the wrong order"),
        ("naughty", [X], {"sin": 1}, Cause.INTERNAL, "process gave float64 where dtype promised float32"),
        ("naughty", [X], {"sin": 2}, Cause.INTERNAL, "gave shape [6] where reshape promised at most [3]"),
        ("naughty", [X], {"sin": 3}, Cause.INTERNAL, "process must return a list"),
        ("naughty", [X], {"sin": 4}, Cause.INTERNAL, "gave 2, 1 and 1 outputs"),
        ("naughty", [X], {"sin": 6}, Cause.INTERNAL, "process called sys.exit('enough')"),
        ("naughty", [X], {"sin": 8}, Cause.INTERNAL, "log has the details"),
    ],
)
def test_refusals(executor, op, inputs, params, cause, text):
    with refused(cause, text):
        executor.process(op, inputs, params)


def test_a_plugin_may_be_a_class_and_may_import_what_lies_beside_it(tmp_path):
    helper = "class Same:\n    process = reshape = dtype = staticmethod(lambda given, params: given)"
    _, file = plugins.write(
        tmp_path,
        {"beside_it": helper, "same_again": "from beside_it import Same\nprocess = reshape = dtype = Same.dtype"},
    )
    executor = bmcpu.init(user_ops=[file, "beside_it:Same"])
    assert executor.process("same", [X])[0].tolist() == executor.process("same_again", [X])[0].tolist() == X.tolist()


def test_a_returned_input_is_copied(executor):
    assert not np.shares_memory(executor.process("naughty", [X])[0], X)


@pytest.mark.parametrize("name", plugins.BROKEN_SOURCES)
def test_a_plugin_that_will_not_load_says_why_and_spares_the_rest(tmp_path, name):
    source, reason = plugins.BROKEN_SOURCES[name]
    executor = bmcpu.init(user_ops=plugins.write(tmp_path, {"clip": plugins.SOURCES["clip"], name: source}))
    for op, params in [(name, {}), (3, {"op_type": 99})]:
        with refused(Cause.LIBRARY_FAILED, reason):
            executor.process(op, [X], params)
    assert executor.process(3, [X], {"op_type": 7, "limits": [0, 1]})[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("sources", [["topk.py"], ["a/exp.py", "exp"], ["user_defined"], ["17.py"], ["a b.py"], [""]])
def test_a_name_that_is_taken_or_unusable_is_refused_at_once(sources):
    with refused(Cause.BAD_REQUEST, f"user op {sources[-1]}"):
        bmcpu.init(user_ops=sources)
