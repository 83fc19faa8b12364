"""An op as its callers see it: no call runs without its inputs and params having been checked."""

import operator
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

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
from tensorpier_server.spec.tensors import result_too_large

_PARAMS_KEPT = 32
_CALLS_KEPT = 64
_kind_of = operator.attrgetter("shape", "dtype")

T = TypeVar("T")
Compute: TypeAlias = Callable[[Sequence[T], Any], list[T]]


class _Passed(NamedTuple):
    params: object  # held, so that no other gets its id
    declared: Sequence[Input]
    dtypes: Sequence[DType]  # of the outputs
    size: int | None  # unless the inputs' values have a part in it


class Op:
    """Threads may share it. `params` is always what this op's `parse_params` returned."""

    def __init__(self, definition: OpDefinition[Any]) -> None:
        self.name = definition.name
        self.number = definition.number
        self.sub_op = definition.sub_op
        self.definition = definition
        self._parsed: dict[tuple[bytes, bytes | None], object] = {}
        self._passed: dict[Hashable, _Passed] = {}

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
            return self._check(inputs, params)[1]

    def exact_shapes(self, inputs: Sequence[Array], params: object) -> list[Shape] | None:
        """The output shapes of a run, or None if only the run can tell."""
        with self._guarded():
            for declared, array in zip(self.definition.inputs_for(len(inputs), params), inputs, strict=True):
                # Only a scalar's check rests on the sizes themselves.
                declared.check_shape(array.shape if declared.scalar else tuple(map(int, array.shape)))
            return self.definition.exact_shapes(inputs, params)

    def process(self, inputs: Sequence[Array], params: object, context: RunContext) -> list[Array]:
        with self._guarded():
            declared, size = self._check(inputs, params)
            if size > context.max_result_bytes:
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

    def _check(self, inputs: Sequence[Array], params: object) -> tuple[Sequence[Input], int]:
        """Each input's declaration, and the known bytes of the result."""
        # A computation repeats its calls, and checking one takes about as long as a small op does.
        key = id(params), *map(_kind_of, inputs)
        if (passed := self._passed.get(key)) is None:
            declared = self.definition.inputs_for(len(inputs), params)
            for each, array in zip(declared, inputs, strict=True):
                each.check_dtype(array.dtype)
                each.check_shape(array.shape)
            dtypes = self.definition.dtype([array.dtype for array in inputs], params)
            size = self._known_bytes(inputs, params, dtypes)
            rests_on_data = self.definition.reads_sizes(len(inputs)) or any(dtype.hasobject for dtype in dtypes)
            if len(self._passed) >= _CALLS_KEPT:
                self._passed.clear()
            self._passed[key] = _Passed(params, declared, dtypes, None if rests_on_data else size)
            return declared, size
        return passed.declared, self._known_bytes(inputs, params, passed.dtypes) if passed.size is None else passed.size

    def _known_bytes(self, inputs: Sequence[Array], params: object, dtypes: Sequence[DType]) -> int:
        size = 0
        for position, (shape, dtype) in enumerate(
            zip(self.definition.exact_shapes(inputs, params) or (), dtypes, strict=False)
        ):
            count = (string_count if dtype.hasobject else element_count)(f"output {position}", shape)
            size += count * (dtype.itemsize + (_longest_string(inputs) if dtype.hasobject else 0))
        return size

    def _guarded(self) -> "_Guard":
        return _Guard(self.name)


class _Guard:
    """Puts an op's name in front of its refusals. NaN and overflow in a caller's data are values like any other."""

    __slots__ = ("_name", "_quiet")

    def __init__(self, name: str) -> None:
        self._name, self._quiet = name, np.errstate(all="ignore")

    def __enter__(self) -> None:
        self._quiet.__enter__()

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        self._quiet.__exit__(None, None, None)
        if isinstance(failure, OdlaError):
            raise failure.cause.error(f"{self._name}: {failure}") from None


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
