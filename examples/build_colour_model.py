"""Build the example model: it names the colour nearest to each RGB value.

python examples/build_colour_model.py colours.onnx
"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

COLOURS = {
    "black": (0, 0, 0),
    "grey": (128, 128, 128),
    "white": (255, 255, 255),
    "red": (255, 0, 0),
    "orange": (255, 165, 0),
    "yellow": (255, 255, 0),
    "green": (0, 160, 0),
    "cyan": (0, 255, 255),
    "blue": (0, 0, 255),
    "purple": (128, 0, 128),
    "pink": (255, 170, 200),
    "brown": (139, 69, 19),
}
SPREAD = 50.0  # how far a colour may stray from its name, in RGB units


def build():
    # With a Gaussian around each colour, the log-odds are linear in the input.
    centres = np.array(list(COLOURS.values()), np.float32)
    constants = [
        numpy_helper.from_array(centres.T / SPREAD**2, "weights"),
        numpy_helper.from_array(-(centres**2).sum(axis=1) / (2 * SPREAD**2), "bias"),
        helper.make_tensor("names", TensorProto.STRING, [len(COLOURS)], [name.encode() for name in COLOURS]),
    ]
    nodes = [
        helper.make_node("Gemm", ["rgb", "weights", "bias"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"], axis=1),
        helper.make_node("ReduceMax", ["probabilities"], ["confidence"], axes=[1], keepdims=0),
        helper.make_node("ArgMax", ["logits"], ["best"], axis=1, keepdims=0),
        helper.make_node("Gather", ["names", "best"], ["name"]),
    ]
    inputs = [helper.make_tensor_value_info("rgb", TensorProto.FLOAT, ["batch", 3])]
    outputs = [
        helper.make_tensor_value_info("name", TensorProto.STRING, ["batch"]),
        helper.make_tensor_value_info("confidence", TensorProto.FLOAT, ["batch"]),
    ]
    graph = helper.make_graph(nodes, "colours", inputs, outputs, constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    onnx.save(build(), sys.argv[1])
