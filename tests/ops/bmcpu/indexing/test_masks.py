import numpy as np
import torch

from tests.ops.bmcpu.indexing import draws
from tests.ops.bmcpu.indexing.draws import same
from tests.ops.calls import loaded, memory_under, process, run


def test_where_agrees_with_torch():
    for rng in draws.generators():
        cond = draws.mask(rng, draws.shape(rng, rng.integers(1, 9), rng.choice([0, 1, 1])))
        same(run("where", [cond]), torch.from_numpy(cond).nonzero().int())


def test_where_on_a_large_mask():
    cond = np.random.default_rng(0).integers(-1, 2, (30, 101, 500)).astype(np.float32)
    same(run("where", [cond]), np.argwhere(cond).astype(np.int32))


def test_any_byte_but_zero_is_a_set_bool():
    cond = np.arange(256, dtype=np.uint8).view(np.bool_)
    same(run("where", [cond]), np.arange(1, 256, dtype=np.int32)[:, None])


def test_where_squeeze_gather_agrees_with_torch():
    for rng in draws.generators():
        [length] = draws.shape(rng, 1, 0)
        cond = draws.mask(rng, (length, *[1] * rng.integers(3)))
        kept = torch.from_numpy(cond).flatten().nonzero().flatten()
        tensors, axes, due = [], [], []
        for _ in range(rng.integers(1, 9)):
            shape = list(draws.shape(rng, rng.integers(1, 4), 0))
            axes.append(draws.axis(rng, len(shape)))
            shape[axes[-1]] = length + rng.integers(3)
            tensors.append(draws.data(rng, shape))
            due.append(torch.from_numpy(tensors[-1]).index_select(axes[-1], kept))
        same(run("where_squeeze_gather", [*tensors, cond], axes=[*axes, *[99] * 8][:8]), *due)


def test_masked_select_agrees_with_torch():
    for rng in draws.generators(400):
        joint = np.array(draws.shape(rng, rng.integers(7), rng.choice([0, 2, 2, 2])), int)
        shapes = [np.where(rng.random(len(joint)) < 0.4, 1, joint)[rng.choice([0, 0, 1, 3]) :] for _ in range(2)]
        data, mask = draws.data(rng, shapes[0]), draws.mask(rng, shapes[1])
        same(run("masked_select", [data, mask]), torch.from_numpy(data).masked_select(torch.tensor(mask != 0)))
        # Transposed, the shapes line up at their first axes.
        joint_data, joint_mask = np.broadcast_arrays(data, mask)
        same(run("masked_select", [data.T, mask.T], bcast_from_begin=True), joint_data.T[joint_mask.T != 0])


def test_masked_select_never_walks_the_broadcast_shape():
    data, mask = np.arange(2**20, dtype=np.int32), np.arange(2**20) == 77
    loaded("masked_select")
    for data_shape, mask_shape in [((-1, 1), (-1,)), ((-1,), (-1, 1)), ((-1, 1), (1024, 1, 1024))]:
        with memory_under(40):
            outputs = process("masked_select", [data.reshape(data_shape), mask.reshape(mask_shape)])
        same(outputs, data)
