"""Convolution on ONNX Runtime's kernels, whose vectors run along the filters. They suit strides and small images.

ONNX Runtime uses them for a `Conv` only if the session owns the weights. Its NCHWc operators take them as an input
instead, so one session serves any weights, and their packed form counts against their owner's quota.
"""

import contextvars
import logging
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.nn.conv.params import WEIGHTS, Activation, Layer, Params
from tensorpier_server.ops.nn.conv.sizes import aligned_floats, even_piece, rounded_up
from tensorpier_server.ops.nn.window_params import Sides, Size
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.run_context import RunContext, checkpoint, current, prepacked, would_keep

_DOMAIN = "com.microsoft.nchwc"
_CHANNELS_AT_ONCE = 4  # ReorderInput takes only multiples of this
# A run cannot be stopped, so an image may take this many multiplications at most: some tens of milliseconds on a core.
_MOST_PRODUCTS = 1 << 31
_CACHED_FLOATS = 1 << 20  # of one run's images, unless one image takes more
_THREADED_PRODUCTS = 1 << 22
_MOST_SESSIONS = 16  # each has its own threads

log = logging.getLogger(__name__)


@cache
def is_usable() -> bool:
    """Whether ONNX Runtime has these kernels, as on x86, and they read the weights as we pack them."""
    probe = contextvars.Context()
    probe.run(current.set, RunContext())
    try:
        for channels, side in (3, 3), (block() + _CHANNELS_AT_ONCE, 3), (2 * block(), 1):  # each has its own kernel
            probe.run(_check, channels, side)
    except Exception as failure:
        log.info("conv2d does without ONNX Runtime's kernels: %s", failure)
        return False
    return True


def _check(channels: int, side: int) -> None:
    """On whole numbers, whose sums are exact in any order."""
    filters, random = block() + 1, np.random.default_rng(0)
    shapes = (1, channels, side, side), (filters, channels, side, side), (filters,), (1, filters, 1, 1)
    x, w, bias, y = (random.integers(-9, 9, shape).astype(FP32) for shape in shapes)
    convolve(Layer(1, channels, side, side, filters, side, side, 0, 0, 1, 1, 1, 1), Params(), x, w, bias, y)
    if not np.array_equal(y.ravel(), (x * w).sum((1, 2, 3)) + bias):
        raise ValueError("they fail the self-check")


@cache
def block() -> int:
    """The channels in a block."""
    session = _open(f"g (float[n, c, h, w] x) => (float[n, b, h, w] y) {{ y = {_DOMAIN}.ReorderInput(x) }}", 1)
    [y] = session.run(None, {"x": np.zeros((1, _CHANNELS_AT_ONCE, 1, 1), FP32)})
    return int(y.shape[1])


class Sizes(NamedTuple):
    """A layer, with its channels and filters padded to whole blocks. Less than a block of channels stays as it is."""

    channels: int
    filters: int
    weights: int
    floats: int  # of one image and its output
    products: int  # for one image
    images: int  # in one run


@lru_cache(256)
def sizes_of(layer: Layer) -> Sizes:
    channels = layer.channels if layer.channels < block() else rounded_up(layer.channels, block())
    filters, plane = rounded_up(layer.filters, block()), layer.out_height * layer.out_width
    weights = filters * channels * layer.kernel_height * layer.kernel_width
    floats, products = channels * layer.height * layer.width + filters * plane, weights * plane
    images = even_piece(layer.batch, min(_CACHED_FLOATS // floats, _MOST_PRODUCTS // products), 1)
    return Sizes(channels, filters, weights, floats, products, images)


def fits(layer: Layer) -> bool:
    return (
        is_usable()
        and (layer.channels < block() or not layer.channels % _CHANNELS_AT_ONCE)
        and layer.stride_height <= layer.height
        and layer.stride_width <= layer.width
        and sizes_of(layer).products <= _MOST_PRODUCTS
    )


def would_keep_weights(layer: Layer) -> bool:
    return would_keep(WEIGHTS, __name__, sizes_of(layer).weights * FP32.itemsize)


def has_workspace(layer: Layer) -> bool:
    sizes = sizes_of(layer)
    # Packing may first make a padded copy of the weights.
    return (2 * sizes.weights + sizes.images * sizes.floats) * FP32.itemsize <= current.get().run_memory


def convolve(layer: Layer, params: Params, x: Array, w: Array, bias: Array, y: Array) -> None:
    sizes = sizes_of(layer)
    images, filters = sizes.images, sizes.filters
    threads = current.get().threads if images * sizes.products >= _THREADED_PRODUCTS else 1
    # Each whole block of filters is unpacked as an image of its own, so that layers of any width share a session.
    unpacked = block() if filters == layer.filters else layer.filters
    session = _session(params.padding, params.stride, params.activation, layer.channels >= block(), unpacked, threads)
    weights = prepacked(WEIGHTS, __name__, sizes.weights * FP32.itemsize, partial(_packed, w, filters, sizes.channels))
    binding = session.io_binding()
    binding.bind_cpu_input("w", weights)
    binding.bind_cpu_input("bias", _padded(bias, (filters,)))
    for first in range(0, layer.batch, images):
        checkpoint()
        out = y[first : first + images].reshape(-1, unpacked, *y.shape[2:])
        binding.bind_cpu_input("x", x[first : first + images])
        binding.bind_output("y", "cpu", 0, FP32.type, out.shape, out.ctypes.data)
        session.run_with_iobinding(binding)


def _padded(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    padded = np.zeros(shape, FP32)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _packed(w: Array, filters: int, channels: int) -> Array:
    """[block of filters][block of channels][tap][channel][filter], though its shape is still that of the weights."""
    depth, shape = block() if channels >= block() else 1, (filters, channels, *w.shape[2:])
    blocks = _padded(w, shape).reshape(filters // block(), block(), channels // depth, depth, -1)
    blocks = blocks.transpose(0, 2, 4, 3, 1)
    packed = aligned_floats(blocks.size)
    packed.reshape(blocks.shape)[...] = blocks
    return packed.reshape(shape)


@lru_cache(_MOST_SESSIONS)
def _session(padding: Sides, stride: Size, activation: Activation, blocked: bool, filters: int, threads: int) -> Any:
    top, right, bottom, left = padding
    relu = ', activation = "Relu"' * (activation is Activation.RELU)
    graph = f"""
        g (float[?, ?, ?, ?] x, float[?, ?, ?, ?] w, float[?] bias) => (float[?, ?, ?, ?] y)
        <int64[4] shape = {{-1, {rounded_up(filters, block())}, 0, 0}}> {{
            {f"blocks = {_DOMAIN}.ReorderInput(x)" * blocked}
            sums = {_DOMAIN}.Conv <pads = {[top, left, bottom, right]}, strides = {list(stride)}{relu}>
                ({"blocks" if blocked else "x"}, w, bias)
            images = Reshape(sums, shape)
            y = {_DOMAIN}.ReorderOutput <channels = {filters}> (images)
        }}
    """
    return _open(graph, threads)


def _open(graph: str, threads: int) -> Any:
    # Imported here, as the engine's process imports the ops too.
    import onnx.parser
    import onnxruntime

    from tensorpier_server.common.onnx_sessions import base_options

    options = base_options(threads)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False  # which would keep its largest run's memory
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17, "{_DOMAIN}": 1]> {graph}')
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
