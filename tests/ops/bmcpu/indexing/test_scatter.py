import ml_dtypes
import numpy as np
import pytest

from tensorpier_server.ops.run_context import RunContext
from tests.ops.bmcpu.indexing import draws
from tests.ops.bmcpu.indexing.draws import same
from tests.ops.calls import loaded, memory_under, process, run, used_memory, zeros

NUMBER_TYPES = ["f4", "f4", "i4", "i4", "f8", "i8", "f2", "u1"]
COMBINE = {
    "assign": lambda old, new: new,
    "add": np.add,
    "sub": np.subtract,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
}


def one_by_one(data, tuples, updates, combine):
    """Neither torch nor onnxruntime promises an order for repeated indices."""
    result = data.copy()
    with np.errstate(all="ignore"):
        for j in np.ndindex(tuples.shape[:-1]):
            place = tuple(tuples[j])
            result[place] = COMBINE[combine](result[place], updates[j])
    return result


def numbers(rng, shape, dtype):
    """Floats whose sums depend on their order, and integers whose sums wrap around."""
    if np.dtype(dtype).kind == "f":
        return np.where(rng.random(shape) < 0.02, np.nan, rng.standard_normal(shape)).astype(dtype)
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))


def draw_scatter(rng):
    dtype = rng.choice(NUMBER_TYPES)
    data = numbers(rng, draws.shape(rng, rng.integers(1, 5)), dtype)
    axes = rng.integers(1, data.ndim + 1)
    tuples = draws.tuples(rng, data.shape[:axes], draws.shape(rng, rng.integers(1, 3), 0))
    return data, tuples, numbers(rng, tuples.shape[:-1] + data.shape[axes:], dtype)


@pytest.mark.parametrize("combine", COMBINE)
def test_tensor_scatter_op_applies_updates_in_order(combine):
    for rng in draws.generators(60):
        inputs = draw_scatter(rng)
        same(run("tensor_scatter_op", inputs, scatter_op=combine), one_by_one(*inputs, combine))


def test_scatter_nd_adds_to_zeros_or_to_its_target():
    for rng in draws.generators():
        data, tuples, updates = draw_scatter(rng)
        indices = tuples[:, 0] if tuples.shape[1:] == (1,) and rng.random() < 0.7 else tuples
        params = {"dim": data.ndim, "shape": [*data.shape, -5]}
        from_zeros = one_by_one(np.zeros_like(data), tuples, updates, "add")
        same(run("scatter_nd", [indices, updates, data.shape], **params), from_zeros)
        if data.ndim > 1:
            same(run("scatter_nd", [indices, updates, data], **params), one_by_one(data, tuples, updates, "add"))


@pytest.mark.parametrize("offset", [0, 4, 60])
def test_scatter_nd_clears_all_of_a_large_output_and_nothing_beside_it(offset):
    shape, memory = (2**20 + 1, 3), np.full(13 << 20, 0x5B, np.uint8)
    start = 64 - memory.ctypes.data % 64 + offset
    context = RunContext(threads=2, allocate=lambda shape, dtype: np.ndarray(shape, dtype, memory, start))
    [output] = run("scatter_nd", [[[7]], np.ones((1, 3), "f4"), shape], context=context, dim=2, shape=shape)
    assert np.flatnonzero(output).tolist() == [21, 22, 23]
    assert (memory == 0x5B).sum() == len(memory) - output.nbytes


@pytest.mark.parametrize("combine", ["assign", "add"])
def test_index_put_broadcasts_its_values(combine):
    for rng in draws.generators():
        data = numbers(rng, draws.shape(rng, rng.integers(1, 5)), rng.choice(NUMBER_TYPES))
        indices = draws.indices(rng, len(data), draws.shape(rng, 1, 0))
        full = indices.shape + data.shape[1:]
        values = numbers(rng, np.where(rng.random(data.ndim) < 0.3, 1, full)[rng.choice([0, 0, 1, 4]) :], data.dtype)
        due = one_by_one(data, indices[:, None], np.broadcast_to(values, full), combine)
        same(run("index_put", [data, indices, values], accumulate=combine == "add"), due)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(("shape", "count"), [((1000, 1), 100_000), ((1000, 2), 400_000), ((50, 700), 4000)])
def test_threads_and_batches_keep_the_order(shape, count, threads):
    rng = np.random.default_rng(0)
    data, values = rng.standard_normal(shape, np.float32), rng.standard_normal((count, shape[1]), np.float32)
    indices = rng.integers(len(data), size=count)
    due = data.copy()
    np.add.at(due, indices, values)
    context = RunContext(threads=threads, allocate=used_memory(0x5B))
    same(run("index_put", [data, indices, values], context=context, accumulate=1), due)


def test_broadcast_values_are_never_built_whole():
    count = 8192
    inputs = [zeros(2, count), np.arange(count) % 2, np.arange(count, dtype=np.float32)[:, None]]
    loaded("index_put")
    with memory_under(30):
        outputs = process("index_put", inputs)
    same(outputs, np.float32([[count - 2], [count - 1]]).repeat(count, 1))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("f4", 0.1),
        ("f4", 3),
        ("f4", np.inf),
        ("f2", 0.1),
        (ml_dtypes.bfloat16, 0.1),
        ("i4", -(2**31)),
        ("u8", 2**63 - 1),
    ],
)
def test_python_numbers_take_the_type_of_the_data(dtype, value):
    data, due = np.zeros((2, 1), dtype), np.array([[0], [value]], dtype)
    same(run("index_put", [data, [1], value], accumulate=1), due)
    same(run("tensor_scatter_op", [data, [[1]], [[value]]]), due)


@pytest.mark.parametrize(("target", "due"), [("f4", "f4"), ("f2", "f2"), ("i4", "i8")])
def test_scatter_nd_has_the_type_of_a_float_target_or_else_of_its_updates(target, due):
    same(run("scatter_nd", [[0], [[2]], np.ones((1, 1), target)], dim=2, shape=[1, 1]), np.full((1, 1), 3, due))
