"""Moves for random graphs that resemble transformers: indices made from `arange(batch)`, and fused layers.

Each has near misses among its choices, and the plain moves between them put the batch on other axes.
"""

import numpy as np
from onnx import TensorProto

from tests.backends.onnx.rows import random_graphs as plain

LAYERS = []


def layer(function):
    LAYERS.append(function)
    return function


class LayerGraph(plain.Graph):
    opsets, ranks = (18, 23), (1, 2, 2, 2, 2, 3)

    @property
    def moves(self):
        moving = [plain.transpose, plain.transpose, plain.fold, plain.unfold, plain.unsqueeze, plain.cut, plain.binary]
        return LAYERS + moving

    def contrib(self, op, *inputs, **attributes):
        return self.add(op, *inputs, domain="com.microsoft", **attributes)

    def cast(self, name, to):
        return self.add("Cast", name, to=to)

    def dimension(self, name, axis):
        """A scalar: mostly this dimension, and else some size that equals it on the sample."""
        if self.chance(0.8):
            return self.add("Gather", self.add("Shape", name), self.ints(axis))
        return self.add("Squeeze", self.size(self.sample[name].shape[axis]))

    def arange(self, limit):
        return self.add("Range", self.ints(0), limit, self.ints(1))

    def row_numbers(self, x, axis=0):
        count = self.dimension(x, axis)
        numbers = self.arange(count)
        match self.choice(*["plain"] * 6, "flipped", "shifted", "rolled", "doubled"):
            case "flipped":
                return self.add("Slice", numbers, *map(self.ints, ([-1], [-plain.OPEN_END], [0], [-1])))
            case "shifted":
                return self.add("Add", numbers, self.ints(-1))
            case "rolled":
                return self.add("Mod", self.add("Add", numbers, self.ints(1)), count)
            case "doubled":
                return self.add("Mul", numbers, self.ints(self.choice(0, -1)))
        return numbers

    def columns(self, x, axis):
        """Indices of shape [1, n], or [rows, 1], into an axis."""
        match self.choice("all", "all", "all", "first", "last", "from values"):
            case "all":
                return self.add("Unsqueeze", self.arange(self.dimension(x, axis)), self.ints([0]))
            case "from values":
                firsts = self.add("Slice", self.add("Flatten", x), *map(self.ints, ([0], [1], [1])))
                return self.indices(firsts)
            case constant:
                return self.ints([[0 if constant == "first" else -1]])

    def like(self, x):
        """A tensor with the shape that `x` has on the sample."""
        shape = self.sample[x].shape
        others = [name for name in self.tensors if self.sample[name].shape == shape]
        return self.choice(x, x, self.choice(*others), self.weights(shape))

    def padding_mask(self, x):
        """A mask over the first two axes of `x`, or lengths."""
        positive = self.add("Greater", self.add("Gather", self.like(x), self.ints(0), axis=2), self.weights([]))
        mask = self.cast(positive, TensorProto.INT32)
        kinds = ["", mask, mask, self.add("Transpose", mask), self.add("ReduceSum", mask, self.ints([1]), keepdims=0)]
        return self.choice(*kinds)

    def attention_bias(self, x):
        rows, length, _ = self.sample[x].shape
        other = self.like(x)
        scores = self.add("MatMul", other, self.add("Transpose", other, perm=[0, 2, 1]))
        biases = [
            self.add("Unsqueeze", scores, self.ints([1])),
            self.weights([self.choice(1, rows), 1, length, length]),
        ]
        return self.choice("", "", *biases)


@layer
def index_by_tuples(graph, x, shape):
    """`x[rows[:, None], columns]` as the dynamo exporter writes it."""
    if len(shape) < 2:
        return None
    axis = graph.choice(0, 0, 0, 1)
    parts = [graph.add("Unsqueeze", graph.row_numbers(x, axis), graph.ints([1])), graph.columns(x, 1 - axis)]
    common = graph.add("Shape", graph.add("Max", *parts))
    parts = [graph.add("Unsqueeze", graph.add("Expand", part, common), graph.ints([-1])) for part in parts]
    in_order = (axis == 0) == graph.chance(0.85)
    return graph.add("GatherND", x, graph.add("Concat", *parts[:: 1 if in_order else -1], axis=-1))


@layer
def index_flattened(graph, x, shape):
    """The same as the TorchScript exporter writes it."""
    if len(shape) < 2:
        return None
    rows = graph.add("Unsqueeze", graph.row_numbers(x), graph.ints([1]))
    starts = graph.add("Mul", rows, graph.choice(*[graph.dimension(x, 1)] * 4, graph.ints(1)))
    source = x if graph.chance(0.85) else graph.add("Transpose", x, perm=[1, 0, *range(2, len(shape))])
    return graph.add("Gather", graph.add("Flatten", source, axis=2), graph.add("Add", graph.columns(x, 1), starts))


@layer
def use_row_numbers(graph, x, shape):
    if not shape:
        return None
    axis = graph.choice(0, 0, graph.axis(shape))
    numbers = graph.row_numbers(x, axis)
    if graph.chance(0.6):
        return graph.add("Gather", graph.like(x), numbers, axis=axis)
    return graph.as_float(graph.choice(numbers, graph.add("Max", numbers, graph.ints(0))))


@layer
def add_table_of_positions(graph, x, shape):
    """`x + table[:length]`, and a reshape by sizes from either."""
    if len(shape) < 2:
        return None
    end = graph.add("Unsqueeze", graph.dimension(x, graph.choice(1, 1, 1, 0)), graph.ints([0]))
    table = graph.weights([graph.choice(1, 4, 9), *[1] * (len(shape) - 2)])
    total = graph.add("Add", x, graph.add("Slice", table, graph.ints([0]), end))
    folded = graph.add("Concat", graph.ints([-1]), end, axis=0)
    return graph.add("Reshape", total, folded) if graph.chance(0.5) else total


@layer
def fused_matmul(graph, x, shape):
    if len(shape) < 2:
        return None
    other = graph.choice(x, graph.any_tensor(), graph.weights([graph.choice(*shape), graph.choice(*shape)]))
    flags = {name: int(graph.chance(0.3)) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    return graph.contrib("FusedMatMul", x, other, **flags)


@layer
def biased_activation(graph, x, shape):
    return graph.contrib(graph.choice("BiasGelu", "FastGelu"), x, graph.weights(shape[-1:])) if shape else None


@layer
def skip_normalize(graph, x, shape):
    if len(shape) < 2:
        return None
    skip = graph.choice(graph.like(x), graph.operand(shape))
    op = graph.choice("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    return graph.contrib(op, *graph.random.sample([x, skip], 2), graph.weights(shape[-1:]), epsilon=0.1)


@layer
def quantized_matmul(graph, x, shape):
    if not shape:
        return None
    scale = graph.constant(np.float32(0.1))
    if graph.chance(0.3):
        return graph.contrib("DynamicQuantizeMatMul", x, graph.constant(np.ones((shape[-1], 2), np.int8)), scale)
    if shape[-1] > 16 or graph.chance(0.4):
        weights = graph.constant(np.ones((shape[-1], 2), np.int8))
        return graph.contrib("MatMulIntegerToFloat", graph.add("QuantizeLinear", x, scale), weights, scale, scale)
    packed = graph.constant(np.arange(16, dtype=np.uint8).reshape(2, 1, 8) * 7)
    sizes = {"K": shape[-1], "N": 2, "bits": 4, "block_size": 16}
    return graph.contrib("MatMulNBits", x, packed, graph.weights([2]), **sizes)


@layer
def projecting_attention(graph, x, shape):
    if len(shape) != 3:
        return None
    parameters = graph.weights([shape[2], 6]), graph.weights([6])
    return graph.contrib("Attention", x, *parameters, graph.padding_mask(x), "", graph.attention_bias(x), num_heads=1)


@layer
def multi_head_attention(graph, x, shape):
    if len(shape) != 3:
        return None
    keys, values, bias = graph.like(x), graph.like(x), graph.attention_bias(x)
    if graph.opset >= 23 and graph.chance(0.5):
        return graph.add("Attention", x, keys, values, bias, q_num_heads=1, kv_num_heads=1)
    return graph.contrib("MultiHeadAttention", x, keys, values, "", graph.padding_mask(x), bias, num_heads=1)


@layer
def embed_and_attend(graph, x, shape):
    if len(shape) != 2:
        return None

    def bits(source):
        return graph.cast(graph.add("Greater", source, graph.weights([])), TensorProto.INT32)

    positions = graph.choice("", "", bits(graph.like(x)), bits(graph.weights([1, shape[1]])))
    tables = graph.weights([2, 4]), graph.weights([64, 4]), "", graph.weights([4]), graph.weights([4])
    inputs = bits(x), "", *tables, bits(graph.like(x)), positions
    states, lengths = graph.contrib("EmbedLayerNormalization", *inputs, outputs=2, epsilon=0.1)
    return graph.contrib("Attention", states, graph.weights([4, 6]), graph.weights([6]), lengths, num_heads=2)
