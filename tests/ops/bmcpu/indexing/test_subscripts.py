import numpy as np
import torch

from tests.ops.bmcpu.indexing import draws
from tests.ops.bmcpu.indexing.draws import same
from tests.ops.calls import memory_under, process, run


def test_pytorch_index_agrees_with_torch():
    for rng in draws.generators():
        data = draws.data(rng, draws.shape(rng, rng.integers(1, 6)))
        start, end = sorted(rng.choice(data.ndim + 1, 2, replace=False).tolist())
        length = draws.shape(rng, 1, 0)
        indices = [draws.indices(rng, size, length) for size in data.shape[start:end]]
        due = torch.from_numpy(data)[(*[slice(None)] * start, *map(draws.longs, indices))]
        same(run("pytorch_index", [data, *indices], start=start, end=end), due)


def test_full_index_agrees_with_numpy():
    """torch differs: it takes a scalar tensor for a plain integer, which does not move the indexed axes."""
    for rng in draws.generators(300):
        data = draws.data(rng, draws.shape(rng, rng.integers(1, 6)))
        count = int(rng.integers(data.ndim + 1))
        joint = np.array(draws.shape(rng, rng.integers(4), 0), int)
        inputs, subscript = [data, np.array([10**9])], [slice(None)] * count
        info = {axis: {"type": 0 if axis < count else 4, "input_index": 77, "input_is_bool": 1} for axis in range(8)}
        for axis in rng.permutation(count)[: rng.integers(count + 2)].tolist():
            shape = np.where(rng.random(len(joint)) < 0.3, 1, joint)[rng.integers(len(joint) + 1) :]
            subscript[axis] = draws.indices(rng, data.shape[axis], shape)
            info[axis] = {"type": "tensor", "input_index": len(inputs)}
            inputs.append(subscript[axis])
        same(run("full_index", inputs, count=count, info=info), data[tuple(subscript)])


def test_one_tensor_may_index_two_axes_of_a_type_as_wide_as_dtype():
    data, entry = np.arange(12, dtype=np.int16).reshape(3, 4), {"type": 5, "input_index": 1}
    same(run("full_index", [data, [-1, 1]], count=2, info=[entry, entry], dtype="fp16"), np.int16([11, 5]))


def test_broadcast_indices_take_memory_in_proportion_to_the_output():
    data, steps = np.arange(4, dtype=np.float32).reshape(2, 2), np.arange(2048) // 1024
    info = [{"type": 5, "input_index": 1}, {"type": 5, "input_index": 2}]
    process("full_index", [data, 0, 0], count=2, info=info)
    with memory_under(40):
        outputs = process("full_index", [data, steps[:, None], steps], count=2, info=info)
    same(outputs, data.repeat(1024, 0).repeat(1024, 1))
