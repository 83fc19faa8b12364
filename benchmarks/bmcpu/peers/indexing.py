import numpy as np
import torch
from torch.nn import functional

from benchmarks.bmcpu.peers.onnx_node import node_call


def _widened(inputs):
    """Both libraries want their indices in 64 bits."""
    return [array.astype(np.int64) if array.dtype.kind == "i" else array for array in inputs]


def _tensors(inputs):
    return [torch.from_numpy(array) for array in _widened(inputs)]


def gather(params, inputs):
    data, indices = _tensors(inputs)
    return {
        "torch": lambda: data.index_select(params["axis"], indices.view(-1)),
        "onnxruntime": node_call("Gather", inputs, axis=params["axis"]),
    }


def gathernd(params, inputs):
    coordinates = inputs[1].astype(np.int64)
    data, by_axis = _tensors([inputs[0], coordinates])
    return {
        "torch": lambda: data[tuple(by_axis)],
        "onnxruntime": node_call("GatherND", [inputs[0], coordinates.T.copy()]),
    }


def where(params, inputs):
    [cond] = _tensors(inputs)
    return {"torch": cond.nonzero, "onnxruntime": node_call("NonZero", inputs, [np.int64])}


def gathernd_tf(params, inputs):
    data, indices = _tensors(inputs)
    batches = torch.arange(len(data))[:, None]
    return {
        "torch": lambda: data[batches, indices[..., 0]],
        "onnxruntime": node_call("GatherND", _widened(inputs), batch_dims=params["batch_dims"]),
    }


def where_squeeze_gather(params, inputs):
    *tables, cond = _tensors(inputs)

    def filtered():
        kept = cond.nonzero().view(-1)
        return [table.index_select(0, kept) for table in tables]

    return {"torch": filtered}


def masked_select(params, inputs):
    data, mask = _tensors([inputs[0], inputs[1] != 0])
    return {"torch": lambda: data.masked_select(mask)}


def embedding(params, inputs):
    indices, weight = _tensors(inputs)
    return {
        "torch": lambda: functional.embedding(indices, weight, params["padding_idx"]),
        "onnxruntime": node_call("Gather", inputs[::-1]),
    }


def _adding_rows(data, rows, updates):
    """onnxruntime is left out: its threads lose updates to a row that comes twice."""
    start, positions, addends = _tensors([data, rows, updates])
    return {"torch": lambda: start.index_add(0, positions, addends)}


def index_put(params, inputs):
    return _adding_rows(*inputs)


def scatter_nd(params, inputs):
    indices, updates, shape = _tensors(inputs)
    sizes, by_axis = shape.tolist(), tuple(indices.T.contiguous())
    return {
        "torch": lambda: torch.zeros(sizes).index_put_(by_axis, updates, accumulate=True),
        "onnxruntime": node_call("ScatterND", [np.zeros(sizes, np.float32), *_widened(inputs[:2])], reduction="add"),
    }


def gather_pt(params, inputs):
    data, indices = _tensors(inputs)
    return {
        "torch": lambda: data.gather(params["axis"], indices),
        "onnxruntime": node_call("GatherElements", inputs, axis=params["axis"]),
    }


def last_two_axes(params, inputs):
    data, rows, columns = _tensors(inputs)
    return {"torch": lambda: data[:, :, rows, columns]}


def embedding_bag(params, inputs):
    weight, indices, offsets = _tensors(inputs)
    return {"torch": lambda: functional.embedding_bag(indices, weight, offsets, mode="sum")}


def reverse_sequence(params, inputs):
    axes = {"time_axis": params["seq_dim"], "batch_axis": params["batch_dim"]}
    return {"onnxruntime": node_call("ReverseSequence", _widened(inputs), **axes)}


def tensor_scatter_op(params, inputs):
    data, indices, updates = inputs
    return _adding_rows(data, indices[:, 0], updates)


def repeat_interleave(params, inputs):
    data, repeats = _tensors(inputs)
    return {"torch": lambda: data.repeat_interleave(repeats, params["dim"], output_size=params["output_size"])}


PEERS = {
    "gather": gather,
    "gathernd": gathernd,
    "where": where,
    "gathernd_tf": gathernd_tf,
    "where_squeeze_gather": where_squeeze_gather,
    "masked_select": masked_select,
    "embedding": embedding,
    "index_put": index_put,
    "scatter_nd": scatter_nd,
    "gather_pt": gather_pt,
    "pytorch_index": last_two_axes,
    "embedding_bag": embedding_bag,
    "reverse_sequence": reverse_sequence,
    "full_index": last_two_axes,
    "tensor_scatter_op": tensor_scatter_op,
    "repeat_interleave": repeat_interleave,
}
