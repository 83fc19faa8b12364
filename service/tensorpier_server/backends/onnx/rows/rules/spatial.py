"""Ops on `[samples, channels, *space]`, which treat each sample on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorpier_server.backends.onnx.rows.alignment import require_same_rows
from tensorpier_server.backends.onnx.rows.rules.arithmetic import ARITHMETIC
from tensorpier_server.backends.onnx.rows.sizes import LEAK, ONE, Shape, Size, Symbols
from tensorpier_server.backends.onnx.rows.step import Rule, Step, each
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Unproved


@dataclass(frozen=True)
class _Window:
    """How a kernel moves along one axis."""

    span: int
    stride: int
    dilation: int
    padding: int


def _samples(step: Step) -> Value:
    source = step.tensor(0)
    source.require_batch_first()
    if source.rank < 3:
        raise Unproved("has an input with no spatial axes")
    if step.attribute("channels_last"):
        raise Unproved("has its channels last")
    return source


def _windows(step: Step, weights: Shape = ()) -> Iterator[_Window]:
    if "kernel_shape" not in step.attributes and any(size.known is None for size in weights[2:]):
        raise Unproved("has a kernel of unknown size")
    kernel = step.attribute("kernel_shape") or [size.factor for size in weights[2:]]
    count = len(kernel)
    strides = step.attribute("strides") or [1] * count
    dilations = step.attribute("dilations") or [1] * count
    pads = step.attribute("pads") or [0] * 2 * count
    for axis, extent in enumerate(kernel):
        span = (extent - 1) * dilations[axis] + 1
        yield _Window(span, strides[axis], dilations[axis], pads[axis] + pads[count + axis])


def _slid(step: Step, size: Size, window: _Window) -> Size:
    """The number of places for a window; only a symbol wherever runtimes disagree on how to round it."""
    mode = step.attribute("auto_pad", b"NOTSET")
    rounds_up = step.attribute("ceil_mode")
    if mode == b"NOTSET" or (mode == b"VALID" and not window.padding):
        if size.known is not None:
            room = size.known + window.padding - window.span
            if room >= 0 and not (rounds_up and (room % window.stride or window.padding)):
                return Size(room // window.stride + 1)
        elif window.stride == 1 and window.padding == window.span - 1 and not rounds_up:
            return size
        elif window.stride == window.span and not window.padding and "Conv" in step.op:
            # The patches of a vision transformer, whose count the graph also computes by division.
            return ARITHMETIC["Div"](step.symbols, size, Size(window.stride))
    elif mode.startswith(b"SAME") and size.known and window.dilation == 1 and not rounds_up:
        return Size(-(-size.known // window.stride))
    return step.symbols.depending_on(size)


def _slide(step: Step, channels: Size, weights: Shape = ()) -> Value:
    source = _samples(step)
    space = (_slid(step, size, window) for size, window in zip(source.shape[2:], _windows(step, weights), strict=True))
    return source.with_shape((source.shape[0], channels, *space))


def _convolution(step: Step) -> Value:
    weights = step.shared(3 if step.op == "QLinearConv" else 1).shape
    return _slide(step, weights[0], weights)


def _fused_convolution(step: Step) -> Value:
    result = _convolution(step)
    if step.has(3):
        require_same_rows(result, step.tensor(3))
    return result


def _pool(step: Step) -> Value:
    # MaxPool's second output is left out: its indices count from the start of the batch.
    return _slide(step, _samples(step).shape[1])


def _global_pool(step: Step) -> Value:
    source = _samples(step)
    return source.resized(dict.fromkeys(range(2, source.rank), ONE))


def _transposed_convolution(step: Step) -> Value:
    source, weights = _samples(step), step.shared(1).shape
    explicit = step.attribute("auto_pad", b"NOTSET") == b"NOTSET" and "output_shape" not in step.attributes
    extras = step.attribute("output_padding") or [0] * (source.rank - 2)
    space = [
        Size((size.known - 1) * window.stride + extra + window.span - window.padding)
        if explicit and size.known
        else step.symbols.depending_on(size)
        for size, window, extra in zip(source.shape[2:], _windows(step, weights), extras, strict=True)
    ]
    return source.with_shape((source.shape[0], weights[1] * Size(step.attribute("group", 1)), *space))


def _move_blocks(step: Step) -> Value:
    source = _samples(step)
    samples, channels, height, width = source.shape
    block = Size(step.attribute("blocksize"))

    def divided(size: Size, divisor: Size) -> Size:
        return size.over(divisor) or step.symbols.depending_on(size)

    if step.op == "DepthToSpace":
        return source.with_shape((samples, divided(channels, block * block), height * block, width * block))
    return source.with_shape((samples, channels * block * block, divided(height, block), divided(width, block)))


def _resize(step: Step) -> Value:
    source = step.tensor(0)
    source.require_batch_first()
    if step.attribute("coordinate_transformation_mode", b"").startswith(b"tf_"):
        raise Unproved("may shift the batch axis")
    if step.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise Unproved("may scale the batch axis")
    # Below four axes onnxruntime interpolates along all of them, and a weight of 0 still passes on a neighbour's NaN.
    if step.attribute("mode", b"nearest") != b"nearest" and source.rank < 4:
        raise Unproved("interpolates along the batch axis")

    axes = [source.axis(axis) for axis in step.attribute("axes") or range(source.rank)]
    if step.has(3) and step.sizes(3):
        sizes: Sequence[Size] = step.sizes(3)
    else:
        scales = step.attribute("scales") or step.shared(1 if step.input_count == 2 else 2).reals
        if scales is None:
            raise Unproved("has no constant scales")
        sizes = [_scaled(step.symbols, source.shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        if size != source.shape[axis] and (size.rows or axis == source.batch_axis):
            raise Unproved("resizes the batch axis" if axis == source.batch_axis else LEAK)
    return source.resized(dict(zip(axes, sizes, strict=True)))


def _scaled(symbols: Symbols, size: Size, scale: float) -> Size:
    return size * Size(int(scale)) if scale.is_integer() else symbols.depending_on(size)


RULES: dict[str, Rule] = {
    **each("Conv ConvInteger QLinearConv", _convolution),
    **each("AveragePool LpPool MaxPool", _pool),
    **each("GlobalAveragePool GlobalLpPool GlobalMaxPool", _global_pool),
    **each("DepthToSpace SpaceToDepth", _move_blocks),
    **each("Resize Upsample", _resize),
    "ConvTranspose": _transposed_convolution,
}
MICROSOFT_RULES: dict[str, Rule] = {
    "FusedConv": _fused_convolution,
    "QLinearAveragePool": _pool,
    "QLinearGlobalAveragePool": _global_pool,
}
