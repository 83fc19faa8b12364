"""An op as its callers see it: every call is checked, whatever was called before it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorpier.protocol.documents import OpSchema
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape, element_count, string_count
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import DType, Input
from tensorpier_server.ops.param_types import INT32_MAX

MAX_OUTPUT_ELEMENTS = INT32_MAX


class Op:
    """Holds no state, so threads may share it. `params` is always what this op's `parse_params` returned."""

    def __init__(self, definition: OpDefinition[Any]) -> None:
        self.name = definition.name
        self.number = definition.number
        self._definition = definition

    def parse_params(self, named: Mapping[str, object], struct: bytes | None = None) -> object:
        """Validated, picklable params. Beside the bytes of the C struct, `named` may hold only the extras."""
        with self._guarded():
            return self._definition.layout.parse(named, struct)

    def output_names(self, params: object) -> Sequence[str]:
        return self._definition.output_names(params)

    def reshape(self, shapes: Sequence[Shape], params: object) -> list[Shape]:
        """The output shapes; where they depend on values, the bound that the params declare."""
        with self._guarded():
            self._check_shapes(shapes)
            outputs = self._definition.reshape([tuple(shape) for shape in shapes], params)
            for name, shape in zip(self.output_names(params), outputs, strict=True):
                element_count(f"output {name}", shape)
            return outputs

    def dtype(self, dtypes: Sequence[DType], params: object) -> list[DType]:
        with self._guarded():
            return self._output_dtypes(dtypes, params)

    def check(self, inputs: Sequence[Array], params: object) -> int:
        """Makes the checks that need no pass over the data, and returns the most bytes that the outputs can take."""
        with self._guarded():
            return sum(
                math.prod(shape) * (dtype.itemsize + (_longest_string(inputs) if dtype.hasobject else 0))
                for _, shape, dtype in self._largest_outputs(inputs, params)
            )

    def process(self, inputs: Sequence[Array], params: object) -> list[Array]:
        with self._guarded():
            for label, shape, _ in self._largest_outputs(inputs, params):
                if math.prod(shape) > MAX_OUTPUT_ELEMENTS:
                    raise Cause.BAD_SHAPE.error(
                        f"{label} would have shape {list(shape)}; the limit is {MAX_OUTPUT_ELEMENTS} elements"
                    )
            return self._definition.compute(inputs, params)

    def schema(self) -> OpSchema:
        definition = self._definition
        schema = OpSchema(
            name=self.name,
            summary=definition.summary,
            inputs=[declared.describe() for declared in definition.inputs],
            outputs=[declared.describe() for declared in definition.outputs],
            params=definition.layout.describe(),
        )
        if self.number is not None:
            schema["number"] = self.number
            schema["struct_size"] = definition.layout.struct_size
        return schema

    def _largest_outputs(self, inputs: Sequence[Array], params: object) -> list[tuple[str, Shape, DType]]:
        dtypes = self._output_dtypes([array.dtype for array in inputs], params)
        self._check_shapes([array.shape for array in inputs])
        shapes = self._definition.largest_shapes(inputs, params)
        outputs = list(zip((f"output {name}" for name in self.output_names(params)), shapes, dtypes, strict=True))
        # These two can be impossible while taking few bytes, so no limit on size would catch them.
        for label, shape, dtype in outputs:
            if dtype.hasobject:
                string_count(label, shape)
            elif 0 in shape:
                element_count(label, shape)
        return outputs

    def _output_dtypes(self, dtypes: Sequence[DType], params: object) -> list[DType]:
        for declared, dtype in zip(self._first_inputs(len(dtypes)), dtypes, strict=True):
            declared.check_dtype(dtype)
        return self._definition.dtype(dtypes, params)

    def _check_shapes(self, shapes: Sequence[Shape]) -> None:
        for declared, shape in zip(self._first_inputs(len(shapes)), shapes, strict=True):
            declared.check_shape(shape)

    def _first_inputs(self, count: int) -> Sequence[Input]:
        inputs = self._definition.inputs
        required = sum(not declared.optional for declared in inputs)
        if not required <= count <= len(inputs):
            due = str(required) if required == len(inputs) else f"{required} to {len(inputs)}"
            names = ", ".join(declared.name for declared in inputs)
            raise Cause.BAD_REQUEST.error(f"takes {due} inputs ({names}), but {count} came")
        return inputs[:count]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            # NaN and overflow in a caller's data are values like any other.
            with np.errstate(all="ignore"):
                yield
        except OdlaError as refusal:
            raise refusal.cause.error(f"{self.name}: {refusal}") from None


def _longest_string(inputs: Sequence[Array]) -> int:
    """Ops only ever copy strings, so no string in an output is longer than this."""
    return max((max(map(len, array.flat), default=0) for array in inputs if array.dtype.hasobject), default=0)
