"""Random graphs of safe and unsafe ops.

A graph grows by moves that are tried on one sample request, so it runs for at least that size. Sizes are small and
often equal to the sample's batch size, because coincidences are what hide a mixed-up axis.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.backends.onnx.rows.running import REJECTED, load, make_requests

OPEN_END = 2**63 - 1
MOVES = []


def move(function):
    MOVES.append(function)
    return function


class Graph:
    moves, opsets, ranks = MOVES, (11, 13, 18, 21), (0, 1, 1, 2, 2, 3, 3)

    def __init__(self, random):
        self.random = random
        self.opset = random.choice(self.opsets)
        self.rows, self.free_size = random.randint(2, 4), random.randint(1, 4)
        self.nodes, self.constants = [], []
        self.inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *self._input_dims()])
            for name in ["x", "z"][: random.randint(1, 2)]
        ]
        (self.sample,) = make_requests(self.model([]), [self.rows], [self.free_size])
        self.tensors = list(self.sample)

    def _input_dims(self):
        return [self.choice("free", "free", 1, 2, 3, 4) for _ in range(self.choice(*self.ranks))]

    def model(self, outputs, nodes=None, inputs=None):
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes or self.nodes, "random", inputs or self.inputs, declared, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def grow(self):
        """Adds one move that runs on the sample, and gives a function that takes it back."""
        lengths = len(self.nodes), len(self.constants), len(self.tensors)

        def undo():
            del self.nodes[lengths[0] :], self.constants[lengths[1] :], self.tensors[lengths[2] :]

        while True:
            source = self.tensors[-1] if self.chance(0.8) else self.any_tensor()
            chosen = self.random.choice(self.moves)
            name, self.last_move = chosen(self, source, self.sample[source].shape), chosen.__name__
            if name and (result := self._try(name, self.nodes[lengths[0] :])) is not None:
                self.sample[name] = result
                self.tensors.append(name)
                return undo
            undo()

    def _try(self, name, nodes):
        feeds = {tensor: self.sample[tensor] for tensor in self.tensors}
        inputs = [helper.make_tensor_value_info(tensor, TensorProto.FLOAT, feeds[tensor].shape) for tensor in feeds]
        try:
            (result,) = load(self.model([name], nodes, inputs), optimize=False).run(None, feeds)
        except REJECTED:
            return None
        return result if 0 < result.size <= 2000 and result.ndim <= 5 else None

    def choice(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def any_tensor(self):
        return self.random.choice(self.tensors)

    def axis(self, shape):
        return self.random.randrange(-len(shape), len(shape)) if shape else 0

    def axes(self, shape):
        chosen = self.random.sample(range(len(shape)), min(len(shape), self.choice(1, 1, 2)))
        return [axis - self.choice(0, len(shape)) for axis in chosen]

    def add(self, op, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def add_with_axes(self, op, source, axes, since=13, **attributes):
        if not axes:
            return self.add(op, source, **attributes)
        if self.opset >= since:
            return self.add(op, source, self.ints(axes), **attributes)
        return self.add(op, source, axes=axes, **attributes)

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def ints(self, values):
        return self.constant(np.array(values, dtype=np.int64))

    def weights(self, shape):
        generator = np.random.default_rng(self.random.randrange(1000))
        return self.constant(np.asarray(generator.normal(size=shape), dtype=np.float32))

    def as_float(self, name):
        return self.add("Cast", name, to=TensorProto.FLOAT)

    def size(self, value):
        """A one-element vector that is `value` on the sample: a constant, or computed from some tensors' shapes."""
        dims = [(name, axis, size) for name in self.tensors for axis, size in enumerate(self.sample[name].shape)]
        name, axis, size = self.random.choice([dim for dim in dims if dim[2] == value] or dims)
        if self.chance(0.25) or value < 1:
            return self.ints([value])
        read = self.add("Gather", self.add("Shape", name), self.ints([axis]))
        if size == value:
            return read
        if value % size == 0:
            return self.add("Mul", read, self.size(value // size) if size > 1 else self.ints([value]))
        if size % value == 0:
            return self.add("Div", read, self.ints([size // value]))
        return self.add("Sub", read, self.ints([size - value]))

    def sizes(self, values):
        return self.add("Concat", *map(self.size, values), axis=0) if values else self.ints([])

    def operand(self, shape):
        """Another tensor that has a fair chance of broadcasting with `shape`."""
        if self.chance(0.6):
            return self.any_tensor()
        return self.weights([self.choice(size, 1, 1) for size in shape][self.choice(0, 1, 2) :])

    def indices(self, source):
        """0 or -1, which fit any axis, by the sign of each element."""
        positive = self.add("Cast", self.add("Greater", source, self.weights([])), to=TensorProto.INT64)
        return self.add("Neg", positive)


@move
def unary(graph, x, shape):
    return graph.add(graph.choice("Relu", "Tanh", "Neg", "Identity", "Dropout"), x)


@move
def binary(graph, x, shape):
    return graph.add(graph.choice("Add", "Mul", "Sub", "Max"), *graph.random.sample([x, graph.operand(shape)], 2))


@move
def where(graph, x, shape):
    return graph.add("Where", graph.add("Less", graph.operand(shape), graph.weights([])), x, graph.operand(shape))


@move
def scale_by_size(graph, x, shape):
    size = graph.add("Size", x) if graph.chance(0.3) else graph.size(graph.choice(1, *shape))
    return graph.add("Mul", x, graph.as_float(size))


@move
def add_positions(graph, x, shape):
    limit = graph.add_with_axes("Squeeze", graph.size(shape[-1] if shape else 1), [0])
    return graph.add("Add", x, graph.as_float(graph.add("Range", graph.ints(0), limit, graph.ints(1))))


@move
def matmul(graph, x, shape):
    if graph.chance(0.5):
        return graph.add("MatMul", x, graph.weights([*shape[-1:], 3][: graph.choice(1, 2, 2)]))
    other = graph.choice(graph.any_tensor(), graph.weights([3, *shape[-2:-1]]))
    return graph.add("MatMul", *graph.random.sample([x, other], 2))


@move
def attention(graph, x, shape):
    if len(shape) < 2:
        return None
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return graph.add("MatMul", x, graph.add("Transpose", x, perm=order))


@move
def gemm(graph, x, shape):
    if len(shape) != 2:
        return None
    other = graph.choice(graph.any_tensor(), graph.weights([graph.choice(*shape), graph.choice(*shape)]))
    bias = [graph.operand(shape)] * graph.choice(0, 1)
    return graph.add("Gemm", x, other, *bias, transA=graph.choice(0, 0, 1), transB=graph.choice(0, 1))


@move
def einsum(graph, x, shape):
    other = graph.any_tensor()
    other_shape = graph.sample[other].shape
    if graph.opset < 12 or not shape or not other_shape:
        return None
    left = "abcde"[: len(shape)]
    right = ""
    for size, spare in zip(other_shape, "vwxyz", strict=False):
        same = [label for label, own in zip(left, shape, strict=True) if own == size and label not in right]
        right += graph.choice(*same[:1], *same, spare)
    result = "".join(label for label in dict.fromkeys(left + right) if graph.chance(0.7))
    return graph.add("Einsum", x, other, equation=f"{left},{right}->{result}")


@move
def normalize(graph, x, shape):
    attributes = {"axis": graph.axis(shape)} if graph.chance(0.8) else {}
    return graph.add(graph.choice("Softmax", "LogSoftmax", "LpNormalization"), x, **attributes) if shape else None


@move
def layer_normalize(graph, x, shape):
    axis = graph.axis(shape)
    return graph.add("LayerNormalization", x, graph.weights(shape[axis:]), axis=axis, epsilon=0.1)


@move
def channel_normalize(graph, x, shape):
    if len(shape) < 3:
        return None
    op, count = graph.choice(("BatchNormalization", 4), ("InstanceNormalization", 2))
    return graph.add(op, x, *[graph.add("Abs", graph.weights([shape[1]]))] * count, epsilon=0.1)


@move
def reduce(graph, x, shape):
    op, since = graph.choice(("ReduceSum", 13), ("ReduceMean", 18), ("ReduceMax", 18))
    axes = graph.axes(shape) if graph.chance(0.9) else []
    return graph.add_with_axes(op, x, axes, since, keepdims=graph.choice(0, 1))


@move
def accumulate(graph, x, shape):
    return graph.add("CumSum", x, graph.ints(graph.axis(shape)))


@move
def top_k(graph, x, shape):
    return graph.add("TopK", x, graph.size(graph.choice(1, 2)), axis=graph.axis(shape), outputs=2)[0]


@move
def triangle(graph, x, shape):
    return graph.add("Trilu", x)


@move
def transpose(graph, x, shape):
    return graph.add("Transpose", x, perm=graph.random.sample(range(len(shape)), len(shape))) if shape else None


def reshape_to(graph, x, shape, target):
    target = [
        0 if shape[axis : axis + 1] == (size,) and graph.chance(0.3) else size for axis, size in enumerate(target)
    ]
    if target and graph.chance(0.5):
        target[graph.axis(target)] = -1
    literal_zero = {"allowzero": 1} if graph.opset >= 14 and 0 not in target and graph.chance(0.3) else {}
    return graph.add("Reshape", x, graph.sizes(target), **literal_zero)


@move
def fold(graph, x, shape):
    at = graph.axis(shape) % max(len(shape), 1)
    return reshape_to(graph, x, shape, [*shape[:at], int(np.prod(shape[at : at + 2])), *shape[at + 2 :]])


@move
def unfold(graph, x, shape):
    if not shape:
        return None
    at = graph.axis(shape) % len(shape)
    first = graph.choice(*(size for size in range(1, shape[at] + 1) if shape[at] % size == 0))
    return reshape_to(graph, x, shape, [*shape[:at], first, shape[at] // first, *shape[at + 1 :]])


@move
def reshape_like_another(graph, x, shape):
    other = graph.choice(*(name for name in graph.tensors if graph.sample[name].size == graph.sample[x].size))
    if graph.chance(0.3):
        return graph.add("Reshape", x, graph.add("Shape", other))
    target = list(graph.sample[other].shape)
    return reshape_to(graph, x, shape, target if graph.chance(0.7) else graph.random.sample(target, len(target)))


@move
def flatten(graph, x, shape):
    return graph.add("Flatten", x, axis=graph.axis(shape))


@move
def squeeze(graph, x, shape):
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    return graph.add_with_axes("Squeeze", x, ones[: graph.choice(0, 1, 2)])


@move
def unsqueeze(graph, x, shape):
    return graph.add_with_axes("Unsqueeze", x, graph.axes([*shape, 1]))


@move
def concat(graph, x, shape):
    return graph.add("Concat", x, graph.choice(x, graph.any_tensor(), graph.weights(shape)), axis=graph.axis(shape))


@move
def split(graph, x, shape):
    axis = graph.axis(shape)
    if not shape or shape[axis] < 2:
        return None
    if graph.opset >= 13 and graph.chance(0.5):
        return graph.choice(*graph.add("Split", x, graph.sizes([1, shape[axis] - 1]), axis=axis, outputs=2))
    count = {"num_outputs": 2} if graph.opset >= 18 else {}
    return graph.choice(*graph.add("Split", x, axis=axis, outputs=2, **count))


@move
def cut(graph, x, shape):
    start = graph.size(graph.choice(0, 0, 0, 1, -1, -2))
    end = graph.choice(graph.ints([graph.choice(OPEN_END, -OPEN_END, -1)]), graph.size(graph.choice(1, *shape)))
    return graph.add("Slice", x, start, end, graph.ints([graph.axis(shape)]), graph.ints([graph.choice(1, 1, 2, -1)]))


@move
def gather(graph, x, shape):
    data = graph.choice(x, x, graph.weights([3, 2]))
    indices = graph.choice(graph.ints(0), graph.ints([-1, 0]), graph.indices(graph.any_tensor()))
    return graph.add("Gather", data, indices, axis=graph.axis(shape))


@move
def gather_elements(graph, x, shape):
    data = graph.choice(x, graph.any_tensor(), graph.weights(shape))
    return graph.add("GatherElements", data, graph.indices(x), axis=graph.axis(shape))


@move
def gather_tuples(graph, x, shape):
    indices = graph.add_with_axes("Unsqueeze", graph.indices(graph.any_tensor()), [-1])
    paired = {"batch_dims": 1} if graph.opset >= 12 and graph.chance(0.5) else {}
    return graph.add("GatherND", graph.choice(x, graph.weights(shape)), indices, **paired) if shape else None


@move
def one_hot(graph, x, shape):
    return graph.add("OneHot", graph.indices(x), graph.size(3), graph.weights([2]), axis=graph.axis([*shape, 1]))


@move
def expand(graph, x, shape):
    target = [graph.choice(size, 1) if size > 1 else graph.choice(1, 2, graph.rows) for size in shape]
    leading = [graph.choice(1, 2, graph.rows)] * graph.choice(0, 1)
    return graph.add("Expand", graph.choice(x, x, graph.weights(shape[1:])), graph.sizes(leading + target))


@move
def fill(graph, x, shape):
    return graph.add("Add", x, graph.add("ConstantOfShape", graph.sizes([graph.choice(size, 1) for size in shape])))


@move
def tile(graph, x, shape):
    source = graph.choice(x, x, graph.weights([graph.choice(1, 2) for _ in shape]))
    return graph.add("Tile", source, graph.sizes([graph.choice(1, 1, 1, 2, graph.rows) for _ in shape]))


@move
def pad(graph, x, shape):
    pads = graph.sizes([graph.choice(0, 0, 0, 0, 1, 2) for _ in shape * 2])
    return graph.add("Pad", x, pads, mode=graph.choice("constant", "edge")) if shape else None


@move
def slide(graph, x, shape):
    space = len(shape) - 2
    if space < 1:
        return None
    kernel = [graph.choice(1, 2, 3) for _ in range(space)]
    window = {"strides": [graph.choice(1, 1, 2) for _ in kernel], "kernel_shape": kernel}
    if graph.chance(0.3):
        window["auto_pad"] = graph.choice("SAME_UPPER", "VALID")
    else:
        window["pads"] = [graph.random.randrange(extent) for extent in kernel * 2]
    op = graph.choice("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool")
    if op.startswith("Conv"):
        channels = [2, shape[1]] if op == "Conv" else [shape[1], 2]
        return graph.add(op, x, graph.weights(channels + kernel), dilations=[graph.choice(1, 2)] * space, **window)
    return graph.add(op, x) if op.startswith("Global") else graph.add(op, x, ceil_mode=graph.choice(0, 1), **window)


@move
def resize(graph, x, shape):
    scales = [graph.choice(1, 1, 1, 2, 1.5) for _ in shape]
    mode, nothing = graph.choice("nearest", "linear"), graph.constant(np.zeros(0, np.float32))
    if graph.chance(0.5):
        return graph.add("Resize", x, nothing, graph.constant(np.float32(scales)), mode=mode)
    sizes = graph.sizes([int(size * scale) for size, scale in zip(shape, scales, strict=True)])
    return graph.add("Resize", x, nothing, "" if graph.opset >= 13 else nothing, sizes, mode=mode)


@move
def recur(graph, x, shape):
    if len(shape) != 3:
        return None
    weights = graph.weights([1, 6, shape[2]]), graph.weights([1, 6, 2])
    return graph.choice(*graph.add("GRU", x, *weights, hidden_size=2, outputs=2))


@move
def look_at_everything(graph, x, shape):
    if graph.chance(0.5):
        return graph.as_float(graph.add("NonZero", x))
    return graph.add("DequantizeLinear", *graph.add("DynamicQuantizeLinear", x, outputs=3))
