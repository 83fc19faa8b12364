"""One node as its rule sees it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tensorpier_server.backends.onnx.rows.sizes import LEAK, Shape, Size, Symbols
from tensorpier_server.backends.onnx.rows.values import Value, small_dims
from tensorpier_server.backends.verdicts import Unproved


class Step:
    """Hands a rule its inputs, and checks whatever the rule leaves out.

    An input that the rule never asks for must be shared, an output that it does not describe must be unused, and rows
    that go in must come out. So an optional input or output that a rule overlooks costs a proof, not its soundness.
    """

    def __init__(self, node: onnx.NodeProto, inputs: Sequence[Value | None], opset: int, symbols: Symbols) -> None:
        self.op = node.op_type
        self.opset = opset
        self.symbols = symbols
        self.input_count = len(inputs)
        self.output_names = list(node.output)
        self.attributes = {attribute.name: attribute for attribute in node.attribute}
        self._inputs = {index: value for index, value in enumerate(inputs) if value is not None}
        self._unread = set(self._inputs)
        self._took_rows = False

    def apply(self, rule: "Rule") -> dict[str, Value]:
        result = rule(self)
        outputs = [result] if isinstance(result, Value) else result
        for index in sorted(self._unread):
            self.shared(index)
        described: dict[str, Value] = {}
        for index, (name, output) in enumerate(itertools.zip_longest(self.output_names, outputs)):
            if name and output is None:
                raise Unproved(f"has an output {index} that may depend on other rows")
            if output is not None and self._took_rows and not output.batched:
                raise Unproved("loses the batch axis")
            if name and output is not None:
                described[name] = output
        return described

    def attribute(self, name: str, default: Any = None) -> Any:
        return onnx.helper.get_attribute_value(self.attributes[name]) if name in self.attributes else default

    def has(self, index: int) -> bool:
        return index in self._inputs

    def has_items(self, index: int) -> bool:
        return self._inputs[index].items is not None

    def is_small(self, index: int) -> bool:
        return small_dims(self._inputs[index].shape) is not None

    def shape(self, index: int) -> Shape:
        """The shape of an input whose elements do not matter."""
        self._unread.discard(index)
        return self._inputs[index].shape

    def carried(self, index: int) -> Value:
        """An input of any kind, for a rule that passes its items on."""
        self._unread.discard(index)
        self._took_rows |= self._inputs[index].batched
        return self._inputs[index]

    def tensor(self, index: int) -> Value:
        """An input that is batched or shared."""
        value = self.carried(index)
        if value.batch_sized:
            raise Unproved(LEAK)
        return value

    def tensors(self) -> list[Value]:
        return [self.tensor(index) for index in self._inputs]

    def shared(self, index: int) -> Value:
        value = self.tensor(index)
        if value.batched:
            raise Unproved(f"takes input {index}, which applies to every row, from the rows")
        return value

    def sizes(self, index: int) -> tuple[Size, ...]:
        """The elements of a small integer input. The rule must check any use of the batch size among them."""
        items = self.carried(index).items
        if items is not None:
            return items
        dims = small_dims(self.shared(index).shape)
        if dims is None:
            raise Unproved(f"has an input {index} of unknown length")
        return tuple(self.symbols.fresh(signed=True) for _ in np.ndindex(dims))

    def array(self, index: int) -> NDArray[np.object_]:
        return np.array(self.sizes(index), dtype=object).reshape([size.factor for size in self.shape(index)])

    def listed_sizes(self, name: str, index: int) -> tuple[Size, ...]:
        """A list that is an attribute in older opsets and an input in newer ones; empty if it is absent."""
        return self.sizes(index) if self.has(index) else tuple(map(Size, self.attribute(name, ())))

    def listed_ints(self, name: str, index: int) -> list[int]:
        sizes = self.listed_sizes(name, index)
        if any(size.known is None for size in sizes):
            raise Unproved(f"has no constant {name}")
        return [size.factor for size in sizes]


Rule = Callable[[Step], Value | Sequence[Value | None]]


def each(ops: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(ops.split(), rule)
