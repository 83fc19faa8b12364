"""NNPACK's other layers."""

from typing import Any

from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.layers.activations import Relu, ReluGrad, Softmax
from tensorpier_server.ops.nn.layers.fully_connected import FullyConnected
from tensorpier_server.ops.nn.layers.pooling import MaxPool2d

DEFINITIONS: tuple[DeviceOpDefinition[Any], ...] = (FullyConnected(), Relu(), ReluGrad(), Softmax(), MaxPool2d())
