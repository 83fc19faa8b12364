"""The bmcpu ops inside your own process, without a server.

with bmcpu.init() as executor:
    values, indices = executor.process("topk", [scores], {"k": 5})
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tensorpier.protocol.arrays import to_array
from tensorpier.protocol.documents import OpSchema
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.op_call import Params, checked_shapes, labelled_inputs, op_call
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.common.spares import RecyclingAllocator
from tensorpier_server.devices.discovery import host_device
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.precompile import usable_cache
from tensorpier_server.ops.registry import bmcpu_ops
from tensorpier_server.ops.run_context import RunContext
from tensorpier_server.ops.user.definition import load_user_op

__all__ = ["Executor", "init"]

_Path = str | os.PathLike[str]


def init(
    *, user_ops: Sequence[_Path] = (), threads: int | None = None, kernel_cache: _Path | None = None
) -> "Executor":
    """The arguments mean what the server's settings `user_op`, `threads` and `kernel_cache` do."""
    if threads is not None and threads < 1:
        raise Cause.BAD_REQUEST.error(f"threads must be at least 1, but is {threads}")
    sources = [user_ops] if isinstance(user_ops, str | os.PathLike) else user_ops
    folder = kernel_cache or os.environ.get("TENSORPIER_KERNEL_CACHE")
    return Executor([os.fspath(source) for source in sources], threads, Path(folder).expanduser() if folder else None)


class Executor:
    """Made by `init`. Any number of threads may call it at once. A failure raises `tensorpier.OdlaError`."""

    def __init__(self, user_ops: Sequence[str], threads: int | None, kernel_cache: Path | None) -> None:
        self._ops = bmcpu_ops()
        self._ops.expect(user_ops)
        for source in user_ops:
            try:
                self._ops.add(load_user_op(source))
            except OdlaError as reason:
                self._ops.give_up(source, reason)
        self._device = host_device(threads, None)
        self._resources = ExitStack()
        self._cache = self._resources.enter_context(usable_cache(kernel_cache))
        self._memory = RecyclingAllocator()
        self._resources.callback(self._memory.spares.close)
        self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.uninit()

    def process(
        self, op: str | int, inputs: Sequence[Any], params: Params = None, *, extras: Params = None
    ) -> list[Array]:
        """Runs an op, given by name or number, with params by name or as the bytes of its C struct."""
        found, parsed = self._prepare(op, params, extras)
        arrays = [to_array(label, value) for label, value in labelled_inputs(inputs)]
        found.load(self._cache)
        return found.process(
            arrays, parsed, RunContext(self._device.threads, self._device.run_memory, self._memory.allocate)
        )

    def reshape(
        self, op: str | int, shapes: Iterable[Iterable[int]], params: Params = None, *, extras: Params = None
    ) -> list[Shape]:
        """The output shapes, or their upper bound where they depend on values."""
        found, parsed = self._prepare(op, params, extras)
        return found.reshape(checked_shapes(shapes), parsed)

    def dtype(
        self, op: str | int, dtypes: Iterable[DTypeLike], params: Params = None, *, extras: Params = None
    ) -> list[np.dtype[Any]]:
        found, parsed = self._prepare(op, params, extras)
        return found.dtype([ElementType.of(np.dtype(dtype)).dtype for dtype in dtypes], parsed)

    def ops(self) -> list[OpSchema]:
        return [op.schema() for op in self._ops]

    def uninit(self) -> None:
        """Later calls are refused. Calls in progress finish."""
        self._ended = True
        self._resources.close()

    def _prepare(self, op: str | int, params: Params, extras: Params) -> tuple[Op, object]:
        if self._ended:
            raise Cause.BAD_REQUEST.error("this executor was ended by uninit; call init for another")
        call = op_call(op, params, extras)
        found = self._ops.resolve(call)
        return found, found.parse_params(call.params, call.struct)
