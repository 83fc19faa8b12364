"""Small graphs in ONNX's text syntax. Each is loaded by onnxruntime, and each that is proved is also run."""

import math

import numpy as np
import onnx
import pytest

from tensorpier_server.backends.onnx.rows import RowProof, RowVerdict, prove_rows
from tests.backends.onnx.rows.running import REJECTED, assert_batched_equals_alone, batch_of, load, make_requests

TABLE = "float[N,4] x"
SEQUENCE = "float[N,S,4] x"
IMAGE = "float[N,2,4,4] x"

CONSTANTS = """
    int64 first = {0}, int64 second = {1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
    int64[1] four = {4}, int64[1] last = {-1}, int64[1] end = {9223372036854775807}, float half = {0.5},
    float[2] w2 = {1, 2}, float[4] w4 = {1, 2, 3, 4}, float[4,2] w42 = {1, 2, 3, 4, 5, 6, 7, 8},
    float[2,2,1,2] kernel = {1, 2, 3, 4, 5, 6, 7, 8}
"""
SIZES = "dims = Shape(x)  n = Gather(dims, zero)  s = Gather(dims, one)"
TOKENS = "float[N,S] x"
# `rows` is arange(N) as a column, and `columns` is arange(S) as a row.
RANGES = f"""{SIZES}  count = Squeeze(n)  width = Squeeze(s)  numbers = Range(first, count, second)
    places = Range(first, width, second)  rows = Unsqueeze(numbers, one)  columns = Unsqueeze(places, zero)"""
HIDDEN = """on = Constant<value = bool {1}>()
    hidden = If(on) <then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Neg(x) }>"""


def graph(inputs, body, opset=18):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1]>
        g ({inputs}) => (y) <{CONSTANTS}> {{ {body} }}"""
    )
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def ints(*values):
    return f"Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()"


def floats(*values):
    return f"Constant<value = float[{len(values)}] {{{', '.join(map(str, values))}}}>()"


def filled(kind, *shape):
    elements = ", ".join(str(index % 7 + 1) for index in range(math.prod(shape)))
    return f"Constant<value = {kind}[{', '.join(map(str, shape))}] {{{elements}}}>()"


def tuples(left, right):
    """`at`: the two broadcast and paired, as the dynamo exporter does it."""
    return f"""both = Max({left}, {right})  common = Shape(both)  p = Expand({left}, common)
        q = Expand({right}, common)  p1 = Unsqueeze(p, last)  q1 = Unsqueeze(q, last)  at = Concat<axis = -1>(p1, q1)"""


FLAT = "flat = Reshape(x, last)  starts = Mul(rows, s)"
QKV = f"qkv = {filled('float', 4, 6)}  bias = {filled('float', 6)}"
SIGNED = "z = Constant<value = int8 {0}>()  q = QuantizeLinear(x, half, z)"
TREE = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0]"""

INDEPENDENT = {
    "identity of booleans": graph("bool[N] x", "y = Identity(x)"),
    "perceptron": graph(TABLE, "a = Gemm(x, w42, w2)  b = Relu(a)  y = Softmax(b)"),
    "embedding": graph("int64[N,S] x", "y = Gather(w42, x)"),
    "inputs with different names for the batch": graph("float[A,4] x, float[B,1] z", "y = Add(x, z)"),
    "nodes out of order": graph(TABLE, "y = Relu(a)  a = Neg(x)"),
    "old softmax after the batch": graph(SEQUENCE, "y = Softmax(x)", opset=11),
    "batch moved away and back": graph(TABLE, "a = Transpose(x)  b = Softmax<axis = 0>(a)  y = Transpose(b)"),
    "masked mean pooling": graph(
        "float[N,S,4] x, int64[N,S] mask",
        """a = Unsqueeze(mask, last)  dims = Shape(x)  b = Expand(a, dims)  m = CastLike(b, x)  c = Mul(x, m)
        total = ReduceSum<keepdims = 0>(c, one)  d = ReduceSum<keepdims = 0>(m, one)  count = Clip(d, half)
        y = Div(total, count)""",
    ),
    "division by the sequence length": graph(SEQUENCE, f"{SIZES}  a = CastLike(s, x)  y = Div(x, a)"),
    "argmax of each row": graph(TABLE, "y = ArgMax<axis = 1, keepdims = 0>(x)"),
    "top k of each row": graph(TABLE, "best, y = TopK(x, two)"),
    "reshape that copies the batch": graph(SEQUENCE, f"t = {ints(0, -1)}  y = Reshape(x, t)"),
    "reshape that infers the batch": graph(IMAGE, f"t = {ints(-1, 32)}  y = Reshape(x, t)"),
    "batch folded with the sequence and back": graph(
        SEQUENCE,
        f"""{SIZES}  flat = {ints(-1, 4)}  a = Reshape(x, flat)  b = Gemm(a, w42)
        t = Concat<axis = 0>(n, s, two)  y = Reshape(b, t)""",
    ),
    "batch folded behind the sequence and back": graph(
        SEQUENCE,
        f"""{SIZES}  a = Transpose<perm = [1, 0, 2]>(x)  b = Flatten<axis = 2>(a)  c = Softmax(b)
        t = Concat<axis = 0>(s, n, four)  d = Reshape(c, t)  y = Transpose<perm = [1, 0, 2]>(d)""",
    ),
    "slice that keeps every row": graph(TABLE, f"{SIZES}  a = Slice(x, zero, end, zero)  y = Slice(a, zero, n, zero)"),
    "constant repeated for each row": graph(
        TABLE,
        f"{SIZES}  t = Concat<axis = 0>(n, one)  a = Unsqueeze(w2, zero)  b = Tile(a, t)  y = Concat<axis = 1>(x, b)",
    ),
    "convolutions": graph(
        IMAGE,
        f"""a = Conv(x, kernel)  b = BatchNormalization(a, w2, w2, w2, w2)  c = MaxPool<kernel_shape = [2, 2]>(b)
        scales = {floats(1, 1, 2, 2)}  d = Resize<mode = "linear">(c, "", scales)  e = SpaceToDepth<blocksize = 2>(d)
        f = DepthToSpace<blocksize = 2>(e)  h = GlobalAveragePool(f)  y = Flatten(h)""",
    ),
    "einsum within rows": graph(SEQUENCE, 'y = Einsum<equation = "...qd,...kd->...qk">(x, x)'),
    "einsum with an implicit output": graph(TABLE, 'y = Einsum<equation = "bi,ij">(x, w42)'),
    "gather within each row": graph("float[N,4] x, int64[N,2] at", "y = GatherElements<axis = 1>(x, at)"),
    "static quantization": graph(
        TABLE,
        """a = QuantizeLinear(x, half)  b = QuantizeLinear(w42, half)  c = MatMulInteger(a, b)
        y = DequantizeLinear(c, half)""",
    ),
    "weights quantized at run time": graph(
        TABLE, "a, b, c = DynamicQuantizeLinear(w4)  d = DequantizeLinear(a, b, c)  y = Mul(x, d)"
    ),
    "dropout at inference": graph(TABLE, "off = Constant<value = bool {0}>()  y = Dropout(x, half, off)"),
    "linear classifier": graph(
        TABLE,
        """a = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x)  b = ai.onnx.ml.Normalizer<norm = "L2">(a)
        label, y = ai.onnx.ml.LinearClassifier<coefficients = [1.0, 2.0, 3.0, 4.0], intercepts = [0.0],
        classlabels_ints = [0, 1]>(b)""",
    ),
    "tree ensemble": graph(
        TABLE,
        f"""a = ai.onnx.ml.TreeEnsembleRegressor<{TREE}, n_targets = 1, target_treeids = [0, 0],
        target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.0, 2.0]>(x)  y = Reshape(a, last)""",
    ),
    "class looked up by index": graph(
        TABLE, "a = ArgMax<axis = 1>(x)  b = ai.onnx.ml.ArrayFeatureExtractor(w4, a)  y = Reshape(b, last)"
    ),
    "encoded features": graph(
        "int64[N,1] x, float[N,4] z",
        """a = ai.onnx.ml.OneHotEncoder<cats_int64s = [0, 1]>(x)  b = Flatten(a)
        c = ai.onnx.ml.ArrayFeatureExtractor(z, two)
        y = ai.onnx.ml.FeatureVectorizer<inputdimensions = [2, 1]>(b, c)""",
    ),
    "each row picks itself": graph(TOKENS, f"{RANGES}  a = Gather(x, numbers)  y = GatherND(a, rows)"),
    "index tuples that start with the row": graph(
        TOKENS, f"{RANGES}  {tuples('rows', 'columns')}  y = GatherND(x, at)"
    ),
    "index into the flattened rows": graph(
        TOKENS, f"{RANGES}  {FLAT}  at = Add(columns, starts)  y = Gather(flat, at)"
    ),
    "table of positions cut to the length": graph(
        TOKENS,
        f"{SIZES}  a = Slice(w4, zero, s)  b = Add(x, a)  t = Concat<axis = 0>(last, s)  y = Reshape(b, t)",
    ),
    "weights reshaped to sizes that the proof cannot compute": graph(
        TABLE, "a = Abs(two)  t = Concat<axis = 0>(four, a)  w = Reshape(w42, t)  y = MatMul(x, w)"
    ),
    "fused activations": graph(
        TABLE,
        """a = com.microsoft.Gelu(x)  b = com.microsoft.QuickGelu(a)  c = com.microsoft.FastGelu(b, w4)
        d = com.microsoft.BiasGelu(c, w4)  e = SimplifiedLayerNormalization(d, w4)
        y = com.microsoft.FusedGemm<activation = "Relu">(e, w42, w2)""",
    ),
    "sum from a fused normalization": graph(
        SEQUENCE, 'a, "", "", y = com.microsoft.SkipLayerNormalization(x, x, w4, w4, w4)'
    ),
    "fused convolution with a residual": graph(
        IMAGE, 'a = Conv(x, kernel)  y = com.microsoft.FusedConv<activation = "Relu">(x, kernel, w2, a)'
    ),
    "attention with a mask": graph(
        "float[N,S,4] x, int32[N,S] mask", f"{QKV}  y = com.microsoft.Attention<num_heads = 2>(x, qkv, bias, mask)"
    ),
    "attention with fixed quantization": graph(
        "float[N,S,4] x, int32[N,S] mask",
        f"""{QKV}  q = QuantizeLinear(x, half)  w = {filled("int8", 4, 6)}
        y = com.microsoft.QAttention<num_heads = 2>(q, w, bias, half, half, mask)""",
    ),
    "rotation by each token's position": graph(
        "float[N,S,4] x, int64[N,S] at",
        """a = com.microsoft.RotaryEmbedding(x, at, w42, w42)  y = RotaryEmbedding<num_heads = 1>(a, w42, w42, at)""",
        opset=23,
    ),
    "quantized operators": graph(
        IMAGE,
        f"""{SIGNED}  a = com.microsoft.QLinearAdd(q, half, z, q, half, z, half, z)
        b = com.microsoft.QLinearMul(a, half, z, q, half, z, half, z)
        c = com.microsoft.QLinearLeakyRelu(b, half, z, half, z)  d = com.microsoft.QLinearSigmoid(q, half, z, half, z)
        e = com.microsoft.QLinearConcat<axis = 1>(half, z, c, half, z, d, half, z)
        f = com.microsoft.QLinearAveragePool<kernel_shape = [2, 2]>(e, half, z, half, z)
        h = com.microsoft.QLinearGlobalAveragePool(f, half, z, half, z)  i = Flatten(h)  w = {filled("int8", 4, 2)}
        j = com.microsoft.QGemm(i, half, z, w, half, z, "", half, z)  y = com.microsoft.DequantizeLinear(j, half, z)""",
    ),
    "weights of four bits": graph(
        "int64[N,S] x",
        f"""table = {filled("uint8", 2, 8)}  scales = {filled("float", 2, 1)}  w = {filled("uint8", 2, 1, 8)}
        a = com.microsoft.GatherBlockQuantized<block_size = 16>(table, x, scales)
        y = com.microsoft.MatMulNBits<K = 16, N = 2, bits = 4, block_size = 16, accuracy_level = 4>(a, w, w2)""",
    ),
}

# In the refused graphs, the node at fault is the one that computes `bad`.
MIXED = {
    "softmax": graph(TABLE, "bad = Softmax<axis = 0>(x)  y = Relu(bad)"),
    "softmax after a transpose": graph(TABLE, "a = Transpose(x)  bad = Softmax(a)  y = Transpose(bad)"),
    "old softmax that flattens the batch in": graph(
        SEQUENCE,
        "a = Transpose<perm = [1, 2, 0]>(x)  bad = Softmax<axis = 1>(a)  y = Transpose<perm = [2, 0, 1]>(bad)",
        opset=11,
    ),
    "softmax over a folded batch": graph(
        TABLE, "a = Reshape(x, last)  bad = Softmax(a)  dims = Shape(x)  y = Reshape(bad, dims)"
    ),
    "centering": graph(TABLE, "bad = ReduceMean(x, zero)  y = Sub(x, bad)"),
    "reduction with no axes": graph(TABLE, "bad = ReduceMax(x)  y = Div(x, bad)"),
    "argmax by default": graph(TABLE, "bad = ArgMax(x)  y = Identity(bad)"),
    "running sum": graph(TABLE, "bad = CumSum(x, first)  y = Relu(bad)"),
    "top k": graph(TABLE, "bad, y = TopK<axis = 0>(x, one)"),
    "layer normalization from axis 0": graph(TABLE, "bad = LayerNormalization<axis = 0>(x, w4)  y = Relu(bad)"),
    "mean and variance by default": graph(IMAGE, "bad = MeanVarianceNormalization(x)  y = Relu(bad)"),
    "batch normalization in training": graph(
        IMAGE, "bad, mean, variance = BatchNormalization<training_mode = 1>(x, w2, w2, w2, w2)  y = Relu(bad)"
    ),
    "dynamic quantization": graph(TABLE, "bad, a, b = DynamicQuantizeLinear(x)  y = DequantizeLinear(bad, a, b)"),
    "similarity of rows": graph(TABLE, "a = Transpose(x)  bad = MatMul(x, a)  y = Relu(bad)"),
    "covariance": graph(TABLE, "bad = Gemm<transA = 1>(x, x)  y = MatMul(x, bad)"),
    "einsum over rows": graph(TABLE, 'bad = Einsum<equation = "ad,bd->a">(x, x)  y = Relu(bad)'),
    "vector plus column": graph("float[N] x", "a = Unsqueeze(x, one)  bad = Add(x, a)  y = Relu(bad)"),
    "first row": graph(TABLE, "bad = Gather(x, first)  y = Sub(x, bad)"),
    "rows picked by the request": graph("float[N,4] x, int64[N] at", "bad = Gather(x, at)  y = Relu(bad)"),
    "columns picked by every request": graph(
        "float[N,4] x, int64[N] at", "bad = Gather<axis = 1>(x, at)  y = Relu(bad)"
    ),
    "elements picked across rows": graph("float[N,4] x, int64[N,4] at", "bad = GatherElements(x, at)  y = Relu(bad)"),
    "reversed rows": graph(TABLE, f"t = {ints(-99)}  bad = Slice(x, last, t, zero, last)  y = Relu(bad)"),
    "nonzero": graph(TABLE, "bad = NonZero(x)  y = Transpose(bad)"),
    "unique": graph("float[N] x", "bad = Unique(x)  y = Relu(bad)"),
    "compress": graph("float[N,4] x, bool[N] keep", "bad = Compress<axis = 0>(x, keep)  y = Relu(bad)"),
    "non-maximum suppression": graph(
        "float[N,3,4] x, float[N,1,3] scores", "bad = NonMaxSuppression(x, scores, two)  y = Identity(bad)"
    ),
    "recurrence along the batch": graph(
        "float[N,1,4] x",
        f"""t = {ints(1, 2, 4)}  w = Reshape(w42, t)  u = {ints(1, 2, 2)}  r = Reshape(w4, u)
        bad = RNN<hidden_size = 2>(x, w, r)  y = Relu(bad)""",
    ),
    "mixing beside an unknown op": graph(TABLE, "a = RandomNormalLike(x)  bad = Softmax<axis = 0>(x)  y = Add(a, bad)"),
    "mixing behind control flow": graph(
        TABLE, f"{HIDDEN}  c = MatMul(hidden, w42)  bad = Softmax<axis = 0>(c)  y = Relu(bad)"
    ),
    "mixing before control flow": graph(
        "float[N,4] z", f"bad = Softmax<axis = 0>(z)  x = Relu(bad)  {HIDDEN}  y = Relu(hidden)"
    ),
    "mixing behind a loop": graph(
        TABLE,
        """a = Loop(second, "", x) <body = b (int64 i, bool go, float[M,4] p) => (bool on, float[M,4] q) {
        on = Identity(go)  q = Relu(p) }>  bad = ReduceMean(a, zero)  y = Sub(x, bad)""",
    ),
    "mixing behind a scatter": graph(
        "float[N,4] x, int64[N,4] at", "a = ScatterElements<axis = 1>(x, at, x)  bad = CumSum(a, first)  y = Relu(bad)"
    ),
    "mixing behind an op that ONNX does not know": graph(
        "float[N,2,2] x", "a = com.microsoft.Inverse(x)  bad = Softmax<axis = 0>(a)  y = Relu(bad)"
    ),
    "mixing behind a use of the batch size": graph(
        TABLE, f"{SIZES}  a = Cast<to = 1>(n)  b = Div(x, a)  bad = Softmax<axis = 0>(b)  y = Relu(bad)"
    ),
    "dynamic quantization where the rows are lost": graph(
        TABLE,
        f"t = {ints(2, -1)}  a = Reshape(x, t)  bad, b, c = DynamicQuantizeLinear(a)  y = DequantizeLinear(bad, b, c)",
    ),
    "dynamically quantized product": graph(
        TABLE, f"w = {filled('int8', 4, 2)}  bad = com.microsoft.DynamicQuantizeMatMul(x, w, half)  y = Relu(bad)"
    ),
    "fused product over rows": graph(TABLE, "bad = com.microsoft.FusedMatMul<transA = 1>(x, x)  y = MatMul(x, bad)"),
    "fused attention over rows": graph(
        SEQUENCE,
        """a = Transpose<perm = [1, 0, 2]>(x)  bad = com.microsoft.MultiHeadAttention<num_heads = 1>(a, a, a)
        y = Relu(bad)""",
    ),
    "fused normalization over rows": graph(
        TABLE, "a = Transpose(x)  bad = com.microsoft.SkipLayerNormalization(a, a, w4)  y = Transpose(bad)"
    ),
    "quantized softmax": graph(
        TABLE,
        f"{SIGNED}  bad = com.microsoft.QLinearSoftmax<axis = 0, opset = 13>(q, half, z, half, z)  y = Identity(bad)",
    ),
}

UNKNOWN = {
    "division by the batch size": graph(TABLE, f"{SIZES}  bad = Cast<to = 1>(n)  y = Div(x, bad)"),
    "batch size added to integers": graph("int64[N,4] x", f"{SIZES}  bad = Add(x, n)  y = Identity(bad)"),
    "count of elements": graph("int64[N,4] x", "a = Size(x)  bad = Mul(x, a)  y = Identity(bad)"),
    "row numbers as values": graph(TOKENS, f"{RANGES}  bad = Cast<to = 1>(rows)  y = Add(x, bad)"),
    "row numbers into a table": graph(TOKENS, f"{RANGES}  bad = Gather(w42, numbers)  y = Relu(bad)"),
    "row numbers as columns": graph(TOKENS, f"{RANGES}  bad = Gather<axis = 1>(x, numbers)  y = Relu(bad)"),
    "row numbers from 1": graph(TOKENS, f"{RANGES}  bad = Range(second, count, second)  y = Gather(x, bad)"),
    "every other row number": graph(
        TOKENS, f"{RANGES}  a = Squeeze(two)  bad = Range(first, count, a)  y = Gather(x, bad)"
    ),
    "shifted row numbers": graph(TOKENS, f"{RANGES}  a = Add(numbers, last)  bad = Gather(x, a)  y = Relu(bad)"),
    "negated row numbers": graph(TOKENS, f"{RANGES}  a = Mul(numbers, last)  bad = Gather(x, a)  y = Relu(bad)"),
    "flipped row numbers": graph(
        TOKENS, f"{RANGES}  t = {ints(-99)}  bad = Slice(numbers, last, t, zero, last)  y = Gather(x, bad)"
    ),
    "clamped row numbers": graph(TOKENS, f"{RANGES}  a = Max(numbers, one)  bad = Gather(x, a)  y = Relu(bad)"),
    "row numbers in a type that wraps around": graph(
        TOKENS, f"{RANGES}  bad = Cast<to = 3>(numbers)  a = Cast<to = 7>(bad)  y = Gather(x, a)"
    ),
    "index tuples that end with the row": graph(
        TOKENS, f"{RANGES}  {tuples('columns', 'rows')}  bad = GatherND(x, at)  y = Relu(bad)"
    ),
    "index tuples into folded rows": graph(
        SEQUENCE, f"{RANGES}  a = Flatten<axis = 2>(x)  bad = GatherND(a, rows)  y = Relu(bad)"
    ),
    "flat index with the wrong stride": graph(
        TOKENS, f"{RANGES}  {FLAT}  at = Add(columns, rows)  bad = Gather(flat, at)  y = Relu(bad)"
    ),
    "flat index into transposed rows": graph(
        TOKENS,
        f"""{RANGES}  {FLAT}  a = Transpose(x)  b = Reshape(a, last)  at = Add(columns, starts)  bad = Gather(b, at)
        y = Relu(bad)""",
    ),
    "flat index with an offset from the request": graph(
        "float[N,S] x, int64[N,1] z", f"{RANGES}  {FLAT}  at = Add(z, starts)  bad = Gather(flat, at)  y = Relu(bad)"
    ),
    "flat index with an offset that a short row lacks": graph(
        TOKENS, f"{RANGES}  {FLAT}  at = Add(one, starts)  bad = Gather(flat, at)  y = Relu(bad)"
    ),
    "flat index with the length of another input": graph(
        "float[N,S] x, float[N,T] z",
        f"""{RANGES}  t = Shape<start = 1>(z)  flat = Reshape(z, last)  starts = Mul(rows, t)  at = Add(columns, starts)
        bad = Gather(flat, at)  y = Relu(bad)""",
    ),
    "rows picked by indices from an unknown node": graph(
        TOKENS, f"{RANGES}  bad = Abs(numbers)  a = Gather(x, bad)  y = Relu(a)"
    ),
    "axis 0 behind control flow that moves the batch away": graph(
        TABLE,
        """on = Constant<value = bool {1}>()
        bad = If(on) <then_branch = t () => (a) { a = Transpose(x) }, else_branch = e () => (b) { b = Transpose(x) }>
        c = Softmax<axis = 0>(bad)  y = Transpose(c)""",
    ),
    "attention with lengths from the request": graph(
        "float[N,S,4] x, int32[N] z",
        f"{QKV}  bad = com.microsoft.Attention<num_heads = 2>(x, qkv, bias, z)  y = Relu(bad)",
    ),
    "attention with a bias for each of two rows": graph(
        "float[N,1,4] x",
        f"""b = {filled("float", 2, 1, 1, 1)}  bad = com.microsoft.MultiHeadAttention<num_heads = 1>(x, x, x, "", "", b)
        y = Relu(bad)""",
    ),
    "rotation with angles for one row": graph(
        "float[N,1,4] x",
        f"a = {filled('float', 1, 1, 2)}  bad = RotaryEmbedding<num_heads = 1>(x, a, a)  y = Relu(bad)",
        23,
    ),
    "rotation from one offset for all rows": graph(
        "float[N,S,4] x, int64[N] at", "bad = com.microsoft.RotaryEmbedding(x, at, w42, w42)  y = Relu(bad)"
    ),
    "statistics that a fused normalization leaves unwritten": graph(
        SEQUENCE, "bad, y = com.microsoft.SkipLayerNormalization(x, x, w4)"
    ),
    "fused normalization with a skip for one row": graph(
        TABLE, "a = Unsqueeze(w4, zero)  bad = com.microsoft.SkipLayerNormalization(x, a, w4)  y = Relu(bad)"
    ),
    "computed size that copies another when it is 0": graph(
        "float[N,S] x, float[N,2,1] z",
        f"""{SIZES}  d = Div(s, two)  a = Expand(z, d)  t = Concat<axis = 0>(last, d, two)  bad = Reshape(a, t)
        y = Relu(bad)""",
    ),
    "table of positions cut to another length": graph(
        "float[N,S] x, float[N,T] z",
        f"""{SIZES}  other = Shape<start = 1>(z)  a = Slice(w4, zero, other)  b = Add(x, a)
        t = Concat<axis = 0>(last, s)  bad = Reshape(b, t)  y = Relu(bad)""",
    ),
    "bias along the batch": graph("float[N] x", "bad = com.microsoft.BiasGelu(x, w4)  y = Relu(bad)"),
    "quantized rows joined": graph(
        TABLE,
        f"{SIGNED}  bad = com.microsoft.QLinearConcat<axis = 0>(half, z, q, half, z, q, half, z)  y = Identity(bad)",
    ),
    "comparison of the batch size": graph(TABLE, f"{SIZES}  bad = Equal(n, one)  a = Neg(x)  y = Where(bad, x, a)"),
    "table cut to the batch size": graph("float[N] x", "n = Shape(x)  bad = Slice(w4, zero, n)  y = Add(x, bad)"),
    "k from the batch size": graph(TABLE, f"{SIZES}  bad, y = TopK(x, n)"),
    "constant with several rows": graph("float[N,2] x", "bad = Add(x, w42)  y = Relu(bad)"),
    "scales along the batch": graph(TABLE, "bad = QuantizeLinear<axis = 0>(x, w4)  y = Identity(bad)"),
    "squeeze with no axes": graph("float[N,1,4] x", "bad = Squeeze(x)  y = Relu(bad)"),
    "reshape to a fixed batch": graph(TABLE, f"t = {ints(2, -1)}  bad = Reshape(x, t)  y = Relu(bad)"),
    "reshape across rows": graph("float[N,3] x", f"t = {ints(-1, 2)}  bad = Reshape(x, t)  y = Relu(bad)"),
    "reshape in place of a transpose": graph(
        TABLE, f"{SIZES}  t = Concat<axis = 0>(four, n)  bad = Reshape(x, t)  y = Transpose(bad)"
    ),
    "unfolding in the wrong order": graph(
        TABLE, "a = Transpose(x)  b = Reshape(a, last)  dims = Shape(x)  bad = Reshape(b, dims)  y = Relu(bad)"
    ),
    "folds in different orders": graph(
        TABLE,
        """a = Transpose(x)  b = Reshape(a, last)  c = Reshape(x, last)  bad = Add(b, c)  dims = Shape(x)
        y = Reshape(bad, dims)""",
    ),
    "dimensions that need not be equal": graph(
        "float[N,T] z, float[N,S] x", f"{SIZES}  t = Concat<axis = 0>(last, s)  bad = Reshape(z, t)  y = Relu(bad)"
    ),
    "reshape that the optimizer lets change the rows": graph(
        "float[N,S] x", f"{SIZES}  t = Concat<axis = 0>(n, one)  bad = Reshape(x, t)  y = Relu(bad)"
    ),
    "the same with a constant that only the optimizer knows": graph(
        "float[N,S] x", f"{SIZES}  a = Neg(last)  t = Concat<axis = 0>(n, a)  bad = Reshape(x, t)  y = Relu(bad)"
    ),
    "the same with a constant that the optimizer does not know": graph(
        "float[N,1,S] x",
        f"""{SIZES}  t = Concat<axis = 0>(zero, zero, four, s)  bad = Reshape(x, t)
        u = Concat<axis = 0>(last, four, s)  y = Reshape(bad, u)""",
    ),
    "concatenated rows": graph(TABLE, "bad = Concat<axis = 0>(x, x)  y = Relu(bad)"),
    "tiled rows": graph(TABLE, f"t = {ints(2, 1)}  bad = Tile(x, t)  y = Relu(bad)"),
    "rows shifted by padding": graph(TABLE, f"t = {ints(1, 0, -1, 0)}  bad = Pad(x, t)  y = Relu(bad)"),
    "at most four rows": graph(TABLE, "bad = Slice(x, zero, four, zero)  y = Relu(bad)"),
    "resized rows": graph(IMAGE, f't = {floats(2, 1, 1, 1)}  bad = Resize(x, "", t)  y = Relu(bad)'),
    "interpolation in a table": graph(
        TABLE, f't = {floats(1, 2)}  bad = Resize<mode = "linear">(x, "", t)  y = Relu(bad)'
    ),
    "triangle of a table": graph(TABLE, "bad = Trilu(x)  y = Relu(bad)"),
    "indices of pooled elements": graph(IMAGE, "bad, y = MaxPool<kernel_shape = [2, 2]>(x)"),
    "weights from the request": graph(IMAGE, "bad = Conv(x, x)  y = Relu(bad)"),
    "vector read as one sample": graph("float[N] x", 'bad = ai.onnx.ml.Normalizer<norm = "L1">(x)  y = Relu(bad)'),
    "noise": graph(TABLE, "bad = RandomNormalLike(x)  y = Add(x, bad)"),
    "dropout in training": graph(TABLE, "on = Constant<value = bool {1}>()  bad = Dropout(x, half, on)  y = Relu(bad)"),
    "another domain": graph("float[N,2,2] x", "bad = com.microsoft.Inverse(x)  y = Relu(bad)"),
    "control flow": graph(
        TABLE,
        """on = Constant<value = bool {1}>()
        bad = If(on) <then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Neg(x) }>
        y = Relu(bad)""",
    ),
    "unused node that needs two rows": graph(TABLE, "bad = Gather(x, second)  y = Relu(x)"),
    "reduction over equal rows": graph(
        TABLE, "dims = Shape(x)  a = Expand(w4, dims)  bad = ReduceMax(a)  y = Mul(x, bad)"
    ),
    "mixed rows of which only the shape is used": graph(
        TABLE, "bad = Softmax<axis = 0>(x)  dims = Shape(bad)  y = Reshape(x, dims)"
    ),
}


@pytest.mark.parametrize("model", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent(model):
    assert prove_rows(model) == RowProof(RowVerdict.INDEPENDENT, "")
    session, requests = load(model), make_requests(model, [2, 1, 3], [3])
    assert_batched_equals_alone(session, requests, session.run(None, batch_of(requests)))


@pytest.mark.parametrize(
    ("model", "verdict"),
    [pytest.param(model, RowVerdict.MIXED, id=name) for name, model in MIXED.items()]
    + [pytest.param(model, RowVerdict.UNKNOWN, id=name) for name, model in UNKNOWN.items()],
)
def test_refused_with_the_node_at_fault(model, verdict):
    load(model)
    proof = prove_rows(model)
    assert proof.verdict is verdict
    assert proof.reason.startswith("node 'bad' ")


@pytest.mark.parametrize(
    ("model", "verdict", "reason"),
    [
        (graph("float[1,4] x", "y = Relu(x)"), RowVerdict.UNKNOWN, "input 'x' has the fixed size 1 on axis 0"),
        (graph(f"{TABLE}, float gain", "y = Mul(x, gain)"), RowVerdict.UNKNOWN, "input 'gain' is not declared as"),
        (graph("float[] x", "y = Relu(x)"), RowVerdict.UNKNOWN, "input 'x' is not declared as"),
        (graph(TABLE, "y = Relu(w42)"), RowVerdict.UNKNOWN, "output 'y' has no batch axis"),
        (graph(TABLE, "y = Shape(x)"), RowVerdict.UNKNOWN, "output 'y' has no batch axis"),
        (graph(TABLE, "y = Reshape(x, last)"), RowVerdict.UNKNOWN, "output 'y' has the batch folded"),
        (graph(TOKENS, f"{RANGES}  y = Identity(rows)"), RowVerdict.UNKNOWN, "output 'y' depends on a row's position"),
        (graph(TABLE, "y = Transpose(x)"), RowVerdict.MIXED, "output 'y' has the batch on axis 1"),
    ],
)
def test_refused_with_the_input_or_output_at_fault(model, verdict, reason):
    proof = prove_rows(model)
    assert proof.verdict is verdict
    assert proof.reason.startswith(reason)


@pytest.mark.parametrize("element_type", ["string", "float16", "bfloat16", "uint8", "double"])
def test_identity_of_any_type(element_type):
    assert prove_rows(graph(f"{element_type}[N,M] x", "y = Identity(x)")).verdict is RowVerdict.INDEPENDENT


def test_an_initializer_listed_as_an_input_needs_no_batch_axis():
    assert prove_rows(graph(f"{TABLE}, float[4,2] w42", "y = MatMul(x, w42)")).verdict is RowVerdict.INDEPENDENT


def test_dimensions_of_one_name_are_a_condition_of_the_proof():
    model = graph("float[N,S] z, float[N,S] x", f"{SIZES}  t = Concat<axis = 0>(last, s)  y = Reshape(z, t)")
    assert prove_rows(model) == RowProof(RowVerdict.INDEPENDENT, equal_axes=((("z", 1), ("x", 1)),))


@pytest.mark.parametrize("skip", [(2, 1, 4), (1, 1, 4), (2, 4)])
def test_a_fused_normalization_does_not_repeat_a_short_skip_across_rows(skip):
    """Its kernel reads `skip` cyclically, so the rule relies on ONNX Runtime's check of the shape."""
    session = load(graph("float[] x, float[] z", "y = com.microsoft.SkipLayerNormalization(x, z, w4)"))
    with pytest.raises(REJECTED, match="skip"):
        session.run(None, {"x": np.ones((2, 3, 4), np.float32), "z": np.ones(skip, np.float32)})


def declaring(model, name, shape):
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    return model


def test_a_wrong_declared_shape_is_harmless_if_nothing_reads_it():
    model = declaring(graph(TABLE, "a = Relu(x)  y = Neg(a)"), "a", [1, 4])
    assert prove_rows(model).verdict is RowVerdict.INDEPENDENT


def test_a_wrong_declared_shape_that_onnxruntime_computes_with_is_refused():
    body = "a = Relu(x)  b = Neg(a)  bad = Shape<end = 1>(b)  t = Concat<axis = 0>(bad, last)  y = Reshape(x, t)"
    model = declaring(graph(TABLE, body), "a", [1, 4])
    (output,) = load(model).run(None, batch_of(make_requests(model, [1, 1], [])))
    assert output.shape == (1, 8)
    assert prove_rows(model) == RowProof(
        RowVerdict.UNKNOWN, "node 'bad' ('Shape') reads a shape that the model declares differently"
    )


def test_a_declared_shape_shows_where_the_batch_is_behind_a_refused_node():
    model = graph(TABLE, f"t = {ints(2, 1)}  a = Tile(x, t)  b = Softmax<axis = 0>(a)  y = Relu(b)")
    assert prove_rows(model).verdict is RowVerdict.UNKNOWN
    assert prove_rows(declaring(model, "a", ["N", 4])).reason == "node 'b' ('Softmax') normalizes over the batch axis"


def test_a_function_does_not_borrow_the_rule_of_its_namesake():
    model = graph(TABLE, "y = Relu(x)")
    body = [onnx.helper.make_node("Softmax", ["a"], ["b"], axis=0)]
    model.functions.append(onnx.helper.make_function("", "Relu", ["a"], ["b"], body, model.opset_import))
    assert prove_rows(model).verdict is RowVerdict.UNKNOWN


def test_a_reason_is_one_short_line_whatever_the_node_is_called():
    model = graph(TABLE, "y = Softmax<axis = 0>(x)")
    model.graph.node[0].name = "forged\nlog line " * 1000
    reason = prove_rows(model).reason
    assert "\n" not in reason
    assert len(reason) < 200


def test_a_node_without_a_name_is_given_by_position():
    model = graph(TABLE, "a = Relu(x)  y = Softmax<axis = 0>(a)")
    model.graph.node[1].name = ""
    assert prove_rows(model).reason == "node #1 ('Softmax') normalizes over the batch axis"


@pytest.mark.parametrize(
    ("start", "doubling"),
    [("s", "Concat<axis = 0>"), ("s", "Mul"), ("n", "Mul"), ("two", "Mul"), ("grid", "Gather")],
)
def test_values_that_double_at_every_node_end_in_a_verdict(start, doubling):
    chain = "  ".join(f"v{index + 1} = {doubling}(v{index}, v{index})" for index in range(200))
    body = f"{SIZES}  grid = Unsqueeze(zero, zero)  v0 = Identity({start})  {chain}  y = Softmax<axis = 0>(x)"
    assert prove_rows(graph(SEQUENCE, body)).verdict is RowVerdict.MIXED


def test_arguments_that_can_only_fail_are_refused_without_an_exception():
    proof = prove_rows(graph(TABLE, "dims = Shape(x)  bad = Gather(dims, four)  y = Reshape(x, bad)"))
    assert proof == RowProof(RowVerdict.UNKNOWN, "node 'bad' ('Gather') has arguments that do not fit its inputs")
