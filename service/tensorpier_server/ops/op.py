"""An op as its callers see it: every call is checked, whatever was called before it."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorpier.protocol.documents import OpSchema
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array, Shape, element_count, string_count
from tensorpier_server.ops import run_context
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.cache import KernelCache
from tensorpier_server.ops.kernels.kernel import Kernel, kernels_used_by
from tensorpier_server.ops.operands import DType, Input
from tensorpier_server.ops.run_context import RunContext
from tensorpier_server.targets import result_too_large

_PARAMS_KEPT = 32

T = TypeVar("T")
Compute: TypeAlias = Callable[[Sequence[T], Any], list[T]]


class Op:
    """Threads may share it. `params` is always what this op's `parse_params` returned."""

    def __init__(self, definition: OpDefinition[Any]) -> None:
        self.name = definition.name
        self.number = definition.number
        self.sub_op = definition.sub_op
        self.definition = definition
        self._parsed: dict[tuple[bytes, bytes | None], object] = {}

    @cached_property
    def kernels(self) -> list[Kernel[..., Any]]:
        return kernels_used_by(type(self.definition))

    def load(self, cache: KernelCache) -> None:
        """Needed before `process`."""
        for kernel in self.kernels:
            if kernel.compiled is None:
                cache.load(kernel)

    def parse_params(self, named: Mapping[str, object], struct: bytes | None = None) -> object:
        """Validated, picklable params. Beside the bytes of the C struct, `named` may hold only the extras."""
        # Callers repeat their params, and reading them takes as long as a small op does.
        key = pickle.dumps(named), struct
        if (params := self._parsed.get(key)) is None:
            with self._guarded():
                params = self.definition.layout.parse(named, struct)
            if len(self._parsed) >= _PARAMS_KEPT:
                self._parsed.clear()
            self._parsed[key] = params
        return params

    def output_names(self, input_count: int, params: object) -> Sequence[str]:
        return self.definition.output_names(input_count, params)

    def reshape(self, shapes: Sequence[Shape], params: object) -> list[Shape]:
        """The output shapes; where they depend on values, the bound that the params declare."""
        with self._guarded():
            for declared, shape in zip(self.definition.inputs_for(len(shapes), params), shapes, strict=True):
                declared.check_shape(shape)
            outputs = self.definition.reshape([tuple(shape) for shape in shapes], params)
            for position, shape in enumerate(outputs):
                element_count(f"output {position}", shape)
            return outputs

    def dtype(self, dtypes: Sequence[DType], params: object) -> list[DType]:
        with self._guarded():
            for declared, dtype in zip(self.definition.inputs_for(len(dtypes), params), dtypes, strict=True):
                declared.check_dtype(dtype)
            return self.definition.dtype(dtypes, params)

    def check(self, inputs: Sequence[Array], params: object) -> int:
        """Makes the checks that need no pass over the data. Returns the bytes of the result, or 0 if that needs one."""
        with self._guarded():
            return self._known_bytes(self.definition.inputs_for(len(inputs), params), inputs, params)

    def exact_shapes(self, inputs: Sequence[Array], params: object) -> list[Shape] | None:
        """The output shapes of a run, or None if only the run can tell."""
        with self._guarded():
            for declared, array in zip(self.definition.inputs_for(len(inputs), params), inputs, strict=True):
                # Only a scalar's check rests on the sizes themselves.
                declared.check_shape(array.shape if declared.scalar else tuple(map(int, array.shape)))
            return self.definition.exact_shapes(inputs, params)

    def process(self, inputs: Sequence[Array], params: object, context: RunContext) -> list[Array]:
        with self._guarded():
            declared = self.definition.inputs_for(len(inputs), params)
            if (size := self._known_bytes(declared, inputs, params)) > context.max_result_bytes:
                raise result_too_large(str(size), context.max_result_bytes)
            return _within(context, self.definition.compute, list(map(Input.for_kernels, declared, inputs)), params)

    def process_checked(self, compute: Compute[T], inputs: Sequence[T], params: object, context: RunContext) -> list[T]:
        """Runs another backend's implementation, on tensors whose shapes and types have passed `check`."""
        with self._guarded():
            return _within(context, compute, inputs, params)

    def schema(self) -> OpSchema:
        definition = self.definition
        schema = OpSchema(
            name=self.name,
            summary=definition.summary,
            inputs=[declared.describe() for declared in definition.inputs],
            outputs=[declared.describe() for declared in definition.outputs],
            params=definition.layout.describe(),
        )
        if self.number is not None:
            schema["number"] = self.number
        if self.sub_op is not None:
            schema["sub_op"] = self.sub_op
        if self.number is not None or self.sub_op is not None:
            schema["struct_size"] = definition.layout.struct_size
        return schema

    def _known_bytes(self, declared: Sequence[Input], inputs: Sequence[Array], params: object) -> int:
        for each, array in zip(declared, inputs, strict=True):
            each.check_dtype(array.dtype)
            each.check_shape(array.shape)
        dtypes = self.definition.dtype([array.dtype for array in inputs], params)
        size = 0
        for position, (shape, dtype) in enumerate(
            zip(self.definition.exact_shapes(inputs, params) or (), dtypes, strict=False)
        ):
            count = (string_count if dtype.hasobject else element_count)(f"output {position}", shape)
            size += count * (dtype.itemsize + (_longest_string(inputs) if dtype.hasobject else 0))
        return size

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            # NaN and overflow in a caller's data are values like any other.
            with np.errstate(all="ignore"):
                yield
        except OdlaError as refusal:
            raise refusal.cause.error(f"{self.name}: {refusal}") from None


def _within(context: RunContext, compute: Compute[T], inputs: Sequence[T], params: object) -> list[T]:
    outer = run_context.current.set(context)
    try:
        outputs = compute(inputs, params)
        run_context.checkpoint()
        return outputs
    finally:
        run_context.current.reset(outer)


def _longest_string(inputs: Sequence[Array]) -> int:
    """Ops only ever copy strings, so no string in an output is longer than this."""
    return max((max(map(len, array.flat), default=0) for array in inputs if array.dtype.hasobject), default=0)
