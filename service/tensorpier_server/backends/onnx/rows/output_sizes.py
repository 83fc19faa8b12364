"""How the sizes of a model's outputs follow from those of its inputs, as far as the trace shows.

The names that a model gives to its dimensions show nothing: exporters take them from the user, and nothing checks them.
"""

from collections.abc import Collection, Sequence

import onnx

from tensorpier_server.backends.onnx.rows.sizes import Size
from tensorpier_server.backends.onnx.rows.trace import Axes, Trace
from tensorpier_server.backends.verdicts import Unproved
from tensorpier_server.spec.shape_rules import OutputSize, OutputSizes


def output_sizes(model: onnx.ModelProto, equal_axes: Sequence[Axes], padded: Collection[str]) -> OutputSizes:
    """For requests in which each group of `equal_axes` has one size, and the `padded` inputs have one length."""
    lengths = {(name, 1) for name in padded}
    apart = [group for group in equal_axes if lengths.isdisjoint(group)]
    joined = lengths.union(*(group for group in equal_axes if group not in apart))
    try:
        trace = Trace(model, [*apart, tuple(joined)])
    except Unproved:
        return {}
    free = {
        (declared.name, axis): size
        for declared in trace.inputs
        for axis, size in enumerate(trace.values[declared.name].shape)
        if size.symbols
    }

    def described(size: Size) -> OutputSize | None:
        if size.rows or (sources := trace.symbols.free_dimensions_in(size)) is None:
            return None
        equals = frozenset(axis for axis, each in free.items() if each == size)
        return OutputSize(equals, frozenset(axis for axis, each in free.items() if each.symbols[0] in sources))

    followed = [output.name for output in model.graph.output if output.name in trace.values]
    return {name: tuple(map(described, trace.values[name].shape)) for name in followed}
