import numpy as np
import torch

from tests.ops.bmcpu.indexing import draws
from tests.ops.bmcpu.indexing.draws import same
from tests.ops.calls import onnxruntime_node, run


def test_reverse_sequence_agrees_with_onnxruntime():
    for rng in draws.generators(80):
        data = draws.data(rng, draws.shape(rng, rng.integers(2, 6)))
        axes = rng.choice(data.ndim, 2, replace=False).tolist()
        lengths = rng.integers(data.shape[axes[0]] + 1, size=data.shape[axes[1]])
        seq_dim, batch_dim = (axis - data.ndim * int(rng.integers(2)) for axis in axes)

        outputs = run("reverse_sequence", [data, lengths], seq_dim=seq_dim, batch_dim=batch_dim)

        time_first = np.moveaxis(data, axes, [0, 1]).copy()
        due = onnxruntime_node("ReverseSequence", [time_first, lengths], data.dtype, time_axis=0, batch_axis=1)
        same(outputs, np.moveaxis(due, [0, 1], axes))


def test_repeat_interleave_agrees_with_torch():
    for rng in draws.generators():
        data = draws.data(rng, draws.shape(rng, rng.integers(1, 5), rng.choice([0, 1, 1])))
        dim = draws.axis(rng, data.ndim)
        shape = [(), (1,), data.shape[dim], data.shape[dim]][rng.integers(4)]
        repeats = np.asarray(rng.integers(rng.choice([1, 4, 20]), size=shape), rng.choice(draws.INDEX_TYPES))
        due = torch.from_numpy(data).repeat_interleave(draws.longs(repeats), dim)
        output_size = rng.choice([None, due.shape[dim]])
        same(run("repeat_interleave", [data, repeats], dim=dim, output_size=output_size), due)
