"""The random peers use their own generators, so they match the op in distribution only."""

import numpy as np
import torch

from benchmarks.bmcpu.peers.onnx_node import node_call


def _top(x, k, axis, largest):
    tensor = torch.from_numpy(x)
    return {
        "torch": lambda: torch.topk(tensor, k, axis, largest),
        "onnxruntime": node_call("TopK", [x, np.array([k])], (np.float32, np.int64), axis=axis, largest=int(largest)),
    }


def _sort(x, axis, descending):
    tensor = torch.from_numpy(x)
    return _top(x, x.shape[axis], axis, descending) | {
        "torch": lambda: torch.sort(tensor, dim=axis, descending=descending, stable=True)
    }


def argsort(params, inputs):
    return _sort(inputs[0], params["axis"], not params["is_ascend"])


def sort_per_dim(params, inputs):
    return _sort(inputs[0], params["dim"], params["descending"])


def topk(params, inputs):
    return _top(inputs[0], params["k"], params["axis"], largest=True)


def topk_ascending(params, inputs):
    return _top(inputs[0], params["k"], params["axis"], largest=False)


def topk_mx(params, inputs):
    return _top(inputs[0], params["k"], params["axis"], largest=not params["is_ascend"])


def unary(params, inputs):
    x = torch.from_numpy(inputs[0])
    return {"torch": lambda: torch.sin(x), "onnxruntime": node_call("Sin", inputs)}


def binary(params, inputs):
    a, b = map(torch.from_numpy, inputs)
    return {"torch": lambda: torch.fmod(a, b), "onnxruntime": node_call("Mod", inputs, (np.int32,), fmod=1)}


def random_uniform(params, inputs):
    shape, lower, upper = inputs[0].tolist(), params["lower"], params["upper"]
    return {
        "torch": lambda: torch.empty(shape).uniform_(lower, upper),
        "onnxruntime": node_call("RandomUniform", [], shape=shape, low=lower, high=upper),
    }


def random_uniform_int(params, inputs):
    shape, minval, maxval = inputs[0].tolist(), inputs[1].item(), inputs[2].item()
    return {"torch": lambda: torch.randint(minval, maxval, shape, dtype=torch.int32)}


def debug(params, inputs):
    return {
        "torch": torch.from_numpy(inputs[0]).clone,
        "onnxruntime": node_call("Identity", inputs, (inputs[0].dtype,)),
    }


PEERS = {
    peers.__name__: peers
    for peers in (
        argsort,
        sort_per_dim,
        topk,
        topk_ascending,
        topk_mx,
        unary,
        binary,
        random_uniform,
        random_uniform_int,
        debug,
    )
}
