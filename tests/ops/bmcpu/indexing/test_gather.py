import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, integer_dtypes

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.indexing import draws
from tests.ops.bmcpu.indexing.draws import same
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
    assert run("gather", [data[:510].reshape(-1, 3), np.arange(170)])[0].tobytes() == data[:510].tobytes()
    assert run("gather_pt", [data, np.arange(512)])[0].tobytes() == raw
    assert run("index_put", [data[::-1], np.arange(512), data])[0].tobytes() == raw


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


@pytest.mark.parametrize("shape", [(1, 900, 70), (7, 900, 3), (700, 900, 1), (1, 300_000, 1), (100_000, 3, 1)], ids=str)
def test_large_gathers_are_cut_anywhere(shape):
    rng = np.random.default_rng(0)
    data = rng.standard_normal(shape, np.float32)
    indices = rng.integers(-shape[1], shape[1], 3 * shape[1] + 1, np.int32)
    same(run("gather", [data, indices], axis=1), data[:, indices])
    each = rng.integers(-shape[1], shape[1], (shape[0], shape[1] + 1, shape[2]), np.int32)
    same(run("gather_pt", [data, each], axis=1), np.take_along_axis(data, each, 1))


def test_gathernd_reads_coordinates_down_the_first_axis():
    for rng in draws.generators():
        data = draws.data(rng, draws.shape(rng, rng.integers(1, 5)))
        sizes = data.shape[: rng.integers(1, data.ndim + 1)]
        whole = np.moveaxis(draws.tuples(rng, sizes, draws.shape(rng, rng.integers(1, 4), 0)), -1, 0)
        fractions = np.copysign(0.75, np.where(whole, whole, rng.choice([-1, 1], whole.shape)))
        given = whole if rng.random() < 0.5 else (whole + fractions).astype(rng.choice(["f2", "f4", "f8"]))
        ignored = {"indice_is_int": int(rng.integers(2)), "batch_dims": int(rng.integers(-2, 9))}
        same(run("gathernd", [data, given], **ignored), data[tuple(whole)])


def test_gathernd_tf_agrees_with_onnxruntime():
    for rng in draws.generators(60):
        data = draws.data(rng, draws.shape(rng, rng.integers(1, 6)))
        batch_dims = int(rng.integers(data.ndim))
        sizes = data.shape[batch_dims : rng.integers(batch_dims, data.ndim) + 1]
        indices = draws.tuples(rng, sizes, data.shape[:batch_dims] + draws.shape(rng, rng.integers(3)))
        due = onnxruntime_node("GatherND", [data, indices.astype(np.int64)], data.dtype, batch_dims=batch_dims)
        same(run("gathernd_tf", [data, indices], batch_dims=batch_dims), due)


def test_gather_pt_agrees_with_torch():
    for rng in draws.generators():
        data = draws.data(rng, draws.shape(rng, rng.integers(1, 7)))
        axis = draws.axis(rng, data.ndim)
        shape = [rng.choice([size, size, rng.integers(size + 1)]) for size in data.shape]
        shape[axis] = rng.integers(12)
        indices = draws.indices(rng, data.shape[axis], shape)
        due = torch.from_numpy(data).gather(axis, draws.longs(indices % data.shape[axis]))
        same(run("gather_pt", [data, indices], axis=axis), due)
