"""Runs programs in cached sessions."""

import math
import pickle
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.backends.onnx.ops import planning, rules
from tensorpier_server.backends.onnx.ops.planning import Checked, Limits
from tensorpier_server.backends.onnx.ops.session import ProgramSession
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.onnx_programs import Operand, Program, ProgramRun, every_node, values_read
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import DeviceTensors, size_of

# What is cached counts by its nodes, with some for itself and for the bytes of its attributes and constants.
_NODES_KEPT = 16_384
_NODES_OF_A_SESSION, _NODES_OF_A_POOL, _NODES_OF_A_CHECK, _BYTES_OF_A_NODE = 64, 448, 8, 1024
_LARGE_BYTES = 2**20
# About how fast a run can fill new memory. It bounds the scratch space that shapes do not tell of.
_BYTES_A_SECOND = 2e9

T = TypeVar("T")


class _Cache(Generic[T]):
    """Holds values up to a total weight. The tenant with most gives up its longest unused."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._entries: dict[int, OrderedDict[Hashable, tuple[T, int]]] = {}
        self._weights: Counter[int] = Counter()

    def get(self, tenant: int, key: Hashable) -> T | None:
        with self._lock:
            if (entry := self._entries.get(tenant, _NONE).get(key)) is None:
                return None
            self._entries[tenant].move_to_end(key)
            return entry[0]

    def put(self, tenant: int, key: Hashable, value: T, weight: int) -> list[T]:
        """Returns those that it displaced. A weight never falls."""
        with self._lock:
            own, displaced = self._entries.setdefault(tenant, OrderedDict()), []
            earlier = own.pop(key, (value, 0))[1]
            own[key] = value, max(min(weight, self._capacity), earlier)
            self._weights[tenant] += own[key][1] - earlier
            while self._weights.total() > self._capacity:
                [(heaviest, _)] = self._weights.most_common(1)
                _, (value, weight) = self._entries[heaviest].popitem(last=False)
                self._weights[heaviest] -= weight
                displaced.append(value)
                if not self._entries[heaviest]:
                    del self._entries[heaviest], self._weights[heaviest]
            return displaced

    def drain(self) -> list[T]:
        with self._lock:
            entries, self._entries, self._weights = self._entries, {}, Counter()
        return [value for own in entries.values() for value, _ in own.values()]


_NONE: dict[Hashable, Any] = {}


class _Parsed(NamedTuple):
    program: Program
    inputs: list[str]
    sizing: frozenset[str]
    weight: int


class ProgramRunner:
    """The runner of all ONNX's ops. Making a session is part of the run that needs it, and is billed with that."""

    def __init__(self, device: Device, max_result_bytes: int) -> None:
        self.on_device = device.on_torch
        self._device = device
        self._limits = Limits(max_result_bytes, device.run_memory)
        self._checks: _Cache[Any] = _Cache(_NODES_KEPT)
        self._sessions: _Cache[ProgramSession] = _Cache(_NODES_KEPT)
        # Each session has an arena. Those that hold working memory share one `run_memory` between their runs.
        self._untrimmed: _Cache[weakref.ref[ProgramSession]] = _Cache(device.run_memory)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: ProgramRun, scope: Scope) -> DeviceTensors:
        tenant, values = params.tenant, dict(inputs)
        pickled: bytes | None = params.pickled
        while pickled is not None:
            parsed = self._parse(tenant, pickled)
            values = {name: values[name] for name in (*parsed.inputs, *outputs) if name in values}
            if pickled is not params.pickled:
                self._between_graphs(values, scope)
            operands = {name: self._operand(values[name], name in parsed.sizing) for name in parsed.inputs}
            checked = self._check(tenant, pickled, parsed, operands, values)
            values |= self._run_graph(tenant, pickled, parsed, checked, values, scope)
            pickled = checked.rest
        return {name: values[name] for name in outputs}

    def trim(self) -> None:
        _trim(self._untrimmed.drain())

    def _parse(self, tenant: int, pickled: bytes) -> _Parsed:
        parsed: _Parsed | None = self._checks.get(tenant, pickled)
        if parsed is None:
            program: Program = pickle.loads(pickled)
            nodes = list(every_node(program.nodes))
            inputs = [name for name in values_read(program.nodes) if name not in program.constants]
            sizing = frozenset(name for node in nodes for name in rules.sizing(node))
            parsed = _Parsed(program, inputs, sizing, len(nodes) + len(pickled) // _BYTES_OF_A_NODE)
            self._checks.put(tenant, pickled, parsed, parsed.weight + _NODES_OF_A_CHECK)
        return parsed

    def _between_graphs(self, values: DeviceTensors, scope: Scope) -> None:
        if scope.interrupt.requested:
            raise Cause.TIMEOUT.error("it was interrupted")
        made = size_of(values)
        if made > self._limits.run_memory:
            raise Cause.TOO_LARGE.error(
                f"its steps hold {made} bytes of values at once; the limit is {self._limits.run_memory} (run_memory)"
            )

    def _operand(self, tensor: Any, is_sizing: bool) -> Operand:
        shape = tuple(tensor.shape)
        if is_sizing and math.prod(shape) <= rules.MOST_SIZES:
            array = _on_host(tensor).copy()
            return Operand(array.dtype, shape, array)
        return Operand(tensor.dtype if isinstance(tensor, np.ndarray) else _from_torch()[tensor.dtype], shape)

    def _check(
        self, tenant: int, pickled: bytes, parsed: _Parsed, operands: dict[str, Operand], values: DeviceTensors
    ) -> Checked:
        strings = [values[name] for name, each in operands.items() if each.dtype.hasobject]
        longest = sum(max(map(len, array.flat), default=0) for array in strings)
        key = (
            pickled,
            longest,
            *[(*each[:2], each.values is not None and each.values.tobytes()) for each in operands.values()],
        )
        checked: Checked | None = self._checks.get(tenant, key)
        if checked is None:
            checked = planning.check(parsed.program, operands, longest, self._limits)
            self._checks.put(tenant, key, checked, parsed.weight + len(operands) + _NODES_OF_A_CHECK)
        return checked

    def _run_graph(
        self,
        tenant: int,
        pickled: bytes,
        parsed: _Parsed,
        checked: Checked,
        values: DeviceTensors,
        scope: Scope,
    ) -> DeviceTensors:
        given = size_of(values)
        is_large = max(checked.working_bytes or 0, given) >= _LARGE_BYTES * max(1, len(checked.protos) // 8)
        key = pickled, len(checked.protos), is_large, checked.declared
        if (session := self._sessions.get(tenant, key)) is None:
            session = ProgramSession(checked, self._device, is_large)
            if session.is_reusable:
                self._sessions.put(
                    tenant, key, session, parsed.weight + _NODES_OF_A_SESSION + is_large * _NODES_OF_A_POOL
                )
        began = time.perf_counter()
        try:
            return self._call(session, checked, {name: values[name] for name in session.inputs}, is_large, scope)
        except OdlaError as error:
            raise session.explain(error) from None
        finally:
            held = max(checked.working_bytes or 0, int((time.perf_counter() - began) * _BYTES_A_SECOND))
            if checked.working_bytes is None and self._device.is_accelerator:
                held = self._device.run_memory
            _trim(self._untrimmed.put(0, id(session), weakref.ref(session), min(held, self._device.run_memory // 2)))

    def _call(
        self, session: ProgramSession, checked: Checked, inputs: DeviceTensors, is_large: bool, scope: Scope
    ) -> DeviceTensors:
        runner, outputs = session.runner, checked.program.outputs
        if runner.on_device:
            on_device = {name: _on_device(tensor, self._device) for name, tensor in inputs.items()}
            return runner.run(on_device, outputs, None, scope)
        arrays = {name: _on_host(tensor) for name, tensor in inputs.items()}
        results = [checked.known[name] for name in outputs]
        if is_large and runner.can_write_in_place and all(each.is_definite for each in results):
            places = {
                name: scope.allocate(each.shape or (), each.dtype) for name, each in zip(outputs, results, strict=True)
            }
            try:
                return runner.run_into(arrays, places, scope.interrupt)
            except OdlaError as error:
                if "shape verification failed" not in str(error):  # a kernel may disagree with ONNX's inference
                    raise
        return runner.run_on_host(arrays, outputs, scope.interrupt)


def _trim(sessions: list[weakref.ref[ProgramSession]]) -> None:
    for each in sessions:
        if (session := each()) is not None:
            session.runner.trim()


def _from_torch() -> dict[Any, np.dtype[Any]]:
    from tensorpier_server.devices.torch_types import FROM_TORCH

    return FROM_TORCH


def _on_host(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor
    from tensorpier_server.backends.device_runs import to_numpy

    return to_numpy(tensor.cpu())


def _on_device(tensor: Any, device: Device) -> Any:
    if not isinstance(tensor, np.ndarray):
        return tensor
    from tensorpier_server.backends.device_runs import to_torch

    return to_torch(tensor).to(str(device.torch_device))
