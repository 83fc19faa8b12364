"""Some layers, and each contender as a call that takes and gives NCHW, with the bias and ReLU applied."""

from functools import partial
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tensorpier_server.ops.run_context import RunContext
from tensorpier_server.spec.prepack_cache import PrepackCache


class Layer(NamedTuple):
    channels: int
    filters: int
    image: int
    kernel: int
    padding: int
    stride: int = 1

    def operands(self, batch):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((batch, self.channels, self.image, self.image), np.float32)
        w = rng.standard_normal((self.filters, self.channels, self.kernel, self.kernel), np.float32)
        return x, w / np.float32(w[0].size ** 0.5), rng.standard_normal(self.filters, np.float32)

    def params(self, algorithm="auto"):
        return {"padding": self.padding, "stride": self.stride, "activation": "relu", "algorithm": algorithm}


LAYERS = {
    "AlexNet conv2": Layer(64, 192, 27, 5, 2),
    "AlexNet conv3": Layer(192, 384, 13, 3, 1),
    "AlexNet conv4": Layer(384, 256, 13, 3, 1),
    "AlexNet conv5": Layer(256, 256, 13, 3, 1),
    "VGG-A conv1": Layer(3, 64, 224, 3, 1),
    "VGG-A conv2": Layer(64, 128, 112, 3, 1),
    "VGG-A conv3.1": Layer(128, 256, 56, 3, 1),
    "VGG-A conv3.2": Layer(256, 256, 56, 3, 1),
    "VGG-A conv4.1": Layer(256, 512, 28, 3, 1),
    "VGG-A conv4.2": Layer(512, 512, 28, 3, 1),
    "VGG-A conv5": Layer(512, 512, 14, 3, 1),
    "OverFeat conv2": Layer(96, 256, 24, 5, 0),
    "OverFeat conv3": Layer(256, 512, 12, 3, 1),
    "OverFeat conv4": Layer(512, 1024, 12, 3, 1),
    "OverFeat conv5": Layer(1024, 1024, 12, 3, 1),
}
# Winograd and FFT gain little or nothing on these.
OTHER_LAYERS = {
    "ResNet conv1": Layer(3, 64, 224, 7, 3, 2),
    "ResNet 1x1, first stage": Layer(256, 64, 56, 1, 0),
    "ResNet 3x3, stride 2": Layer(128, 128, 56, 3, 1, 2),
    "ResNet 1x1, last stage": Layer(2048, 512, 7, 1, 0),
    "ViT patches": Layer(3, 768, 224, 16, 0, 16),
    "LeNet conv1": Layer(1, 6, 32, 5, 0),
    "MobileNet 1x1": Layer(144, 32, 28, 1, 0),
}


def ours(op, operands, params, threads, allocate):
    """As a worker runs it on resident weights: what a call derives from them, the next one finds."""
    forms, parsed = {}, op.parse_params(params)

    def call():
        prepacked = PrepackCache({"1": forms}, room=1 << 62)
        (y,) = op.process(operands, parsed, RunContext(threads, allocate=allocate, prepacked=prepacked))
        forms.update({form: kept for (_, form), kept in prepacked.added.items()})
        return y

    return call


def on_onnxruntime(layer, operands, threads):
    x, w, bias = operands
    graph = helper.make_graph(
        [
            helper.make_node(
                "Conv", ["x", "w", "bias"], ["sums"], pads=[layer.padding] * 4, strides=[layer.stride] * 2
            ),
            helper.make_node("Relu", ["sums"], ["y"]),
        ],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(w, "w"), numpy_helper.from_array(bias, "bias")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": x})[0]


def on_torch(layer, operands, threads, nnpack=False):
    import torch

    torch.set_num_threads(threads)
    convolve = torch._nnpack_spatial_convolution if nnpack else torch.nn.functional.conv2d
    call = partial(convolve, *map(torch.from_numpy, operands), padding=[layer.padding] * 2, stride=[layer.stride] * 2)
    return lambda: call().relu_().numpy()
