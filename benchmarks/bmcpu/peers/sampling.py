import numpy as np
import torch
from torch.nn import functional

from benchmarks.bmcpu.peers.onnx_node import node_call


def adaptive_average_pool(params, inputs):
    x = torch.from_numpy(inputs[0])
    return {"torch": lambda: functional.adaptive_avg_pool2d(x, params["output_shape"][:2])}


def adaptive_average_pool_3d(params, inputs):
    x = torch.from_numpy(inputs[0])
    return {
        "torch": lambda: functional.adaptive_avg_pool3d(x, params["output_shape"]),
        "onnxruntime": node_call("GlobalAveragePool", inputs),
    }


def adaptive_max_pool(params, inputs):
    x = torch.from_numpy(inputs[0])
    return {"torch": lambda: functional.adaptive_max_pool2d(x, params["output_shape"][:2])}


def resize_interpolation(params, inputs):
    x, size = torch.from_numpy(inputs[0]), inputs[1].tolist()
    node_inputs = [inputs[0], None, None, np.array([*x.shape[:2], *size])]
    return {
        "torch": lambda: functional.interpolate(x, size, mode="bilinear", align_corners=True),
        "onnxruntime": node_call("Resize", node_inputs, mode="linear", coordinate_transformation_mode="align_corners"),
    }


def affine_grid_generator(params, inputs):
    theta, size = torch.from_numpy(inputs[0]), inputs[1].tolist()
    return {
        "torch": lambda: functional.affine_grid(theta, size, align_corners=False),
        "onnxruntime": node_call("AffineGrid", [inputs[0], np.array(size)], opset=20),
    }


def grid_sampler(params, inputs):
    x, grid = map(torch.from_numpy, inputs)
    return {
        "torch": lambda: functional.grid_sample(x, grid, align_corners=True),
        "onnxruntime": node_call("GridSample", inputs, align_corners=1),
    }


def affine_grid_sampler(params, inputs):
    theta, size, x = torch.from_numpy(inputs[0]), inputs[1].tolist(), torch.from_numpy(inputs[2])
    make_grid = node_call("AffineGrid", [inputs[0], np.array(size)], opset=20)
    sample = node_call("GridSample", [inputs[2], *make_grid()])
    return {
        "torch": lambda: functional.grid_sample(x, functional.affine_grid(theta, size, False), align_corners=False),
        # Two sessions, of which the second holds a grid that was made beforehand.
        "onnxruntime": lambda: make_grid() and sample(),
    }


PEERS = {
    peers.__name__: peers
    for peers in (
        adaptive_average_pool,
        adaptive_average_pool_3d,
        adaptive_max_pool,
        resize_interpolation,
        affine_grid_generator,
        grid_sampler,
        affine_grid_sampler,
    )
}
