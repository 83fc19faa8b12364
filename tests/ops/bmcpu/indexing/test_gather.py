import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, integer_dtypes

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tests.ops.calls import check, onnxruntime_node, process, refused, reshape, run, zeros


@given(array_shapes(max_dims=4, max_side=4), integer_dtypes(endianness="="), st.data())
def test_gather_agrees_with_onnxruntime(shape, index_type, data):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    valid = st.integers(-shape[axis], shape[axis] - 1)
    indices = data.draw(arrays(index_type, array_shapes(min_dims=0, min_side=0, max_side=3), elements=valid))

    [output] = run("gather", [x, indices], axis=axis)

    due = onnxruntime_node("Gather", [x, indices.astype(np.int64)], np.float32, axis=axis)
    np.testing.assert_array_equal(output, due, strict=True)
    assert reshape("gather", [shape, indices.shape], axis=axis) == [output.shape]
    assert check("gather", [x, indices], axis=axis) == output.nbytes


@pytest.mark.parametrize("element", [each for each in ElementType if each is not ElementType.BYTES], ids=str)
def test_every_datatype_keeps_its_bits(element):
    raw = np.random.default_rng(0).bytes(512 * element.dtype.itemsize)
    data = np.frombuffer(raw, element.dtype)
    [output] = run("gather", [data, np.arange(512, dtype=np.uint64)[::-1]])
    assert (output.dtype, output[::-1].tobytes()) == (element.dtype, raw)
    assert run("gather", [data, 0])[0].tobytes() == raw[: element.dtype.itemsize]


def test_strings_are_gathered_and_their_lengths_count_toward_the_bound():
    data = np.array([b"", b"a\0", b"x" * 1000], object)
    assert run("gather", [data, [1, 0, -1, 2]])[0].tolist() == [b"a\0", b"", data[2], data[2]]
    assert run("gather", [data, 1])[0].item() == b"a\0"
    assert check("gather", [data, np.full(1000, 2)]) > 1000 * 1000
    with refused(Cause.BAD_SHAPE, "2097152 strings"):
        check("gather", [np.full((1, 2048), b"", object), np.zeros(1024, np.int8)])


def test_an_empty_tensor_may_have_huge_axes():
    assert run("gather", [zeros(2**40, 3, 0), [1, 2]], axis=1)[0].shape == (2**40, 2, 0)
    assert run("gather", [zeros(2**40, 0), np.zeros(0, int)], axis=1)[0].shape == (2**40, 0)


def test_a_huge_result_is_measured_and_never_allocated():
    inputs = [zeros(1, 2**17), np.zeros(2**17, np.int8)]
    assert check("gather", inputs) == 2**36
    with refused(Cause.BAD_SHAPE, "the limit is 2147483647 elements"):
        process("gather", inputs)


@pytest.mark.parametrize(
    ("inputs", "axis", "cause", "text"),
    [
        ([zeros(3), [0, 3]], 0, Cause.BAD_REQUEST, "indices must be from -3 to 2, but 3 came"),
        ([zeros(3), [-4, 0]], 0, Cause.BAD_REQUEST, "but -4 came"),
        ([zeros(3), [2**32]], 0, Cause.BAD_REQUEST, "but 4294967296 came"),
        ([zeros(3), np.uint64(2**64 - 1)], 0, Cause.BAD_REQUEST, "but 18446744073709551615 came"),
        ([zeros(0, 3), [3]], 1, Cause.BAD_REQUEST, "but 3 came"),
        ([zeros(0), [0]], 0, Cause.BAD_REQUEST, "an axis that is empty"),
        ([zeros(3), [0]], 1, Cause.BAD_REQUEST, "axis must be from -1 to 0"),
        ([zeros(3), [0.0]], 0, Cause.BAD_DTYPE, "but FP64 came"),
        ([zeros(3), [True]], 0, Cause.BAD_DTYPE, "but BOOL came"),
        ([zeros(), 0], 0, Cause.BAD_SHAPE, "at least one dimension"),
        ([zeros(*[1] * 9), 0], 0, Cause.BAD_SHAPE, "input data has 9 dimensions"),
        ([zeros(*[1] * 8), [[0]]], 0, Cause.BAD_SHAPE, "the output has 9 dimensions"),
        ([zeros(0, 2**40), np.zeros((0, 2**40), int)], 0, Cause.BAD_SHAPE, "overflows"),
    ],
)
def test_gather_refusals(inputs, axis, cause, text):
    with refused(cause, text):
        process("gather", inputs, axis=axis)
