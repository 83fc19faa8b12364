"""Runs programs in cached sessions."""

import contextlib
import math
import pickle
import time
import weakref
from typing import Any, NamedTuple

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.onnx.ops import planning, rules
from tensorpier_server.backends.onnx.ops.cache import TenantCache
from tensorpier_server.backends.onnx.ops.planning import Checked, Limits
from tensorpier_server.backends.onnx.ops.session import ProgramSession
from tensorpier_server.backends.onnx.ops.tensors import dtype_of, on_host
from tensorpier_server.devices.capture_mode import between_captures
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.onnx_programs import Operand, Program, ProgramRun, every_node, values_read
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import DeviceTensors, size_of

# What is cached counts in nodes, with some for itself. A session with threads or a device's handles counts for more.
_NODES_KEPT = 16_384
_NODES_OF_A_CHECK, _NODES_OF_A_SESSION, _NODES_OF_A_LARGE_SESSION = 8, 64, 512
_BYTES_OF_A_NODE = 1024
# The time that a session took to make tells of the nodes that ONNX Runtime put in place of a function.
_SECONDS_OF_A_NODE = 1e-4
# Threads and optimizers pay from about so many bytes of values for each node, and for no fewer than eight nodes.
_LARGE_BYTES = 2**17
# About how fast a run can fill new memory. It bounds the scratch space that shapes do not tell of.
_BYTES_A_SECOND = 2e9


class _Parsed(NamedTuple):
    program: Program
    inputs: list[str]
    sizing: frozenset[str]
    weight: int


class ProgramRunner:
    """The runner of all ONNX's ops. Making a session is part of the run that needs it."""

    def __init__(self, device: Device, max_result_bytes: int) -> None:
        self.on_device = device.on_torch
        self._device = device
        self._limits = Limits(max_result_bytes, device.run_memory)
        self._checks = TenantCache[Any](_NODES_KEPT)
        self._sessions = TenantCache[ProgramSession](_NODES_KEPT)
        # Each session has an arena. Those that hold working memory between their runs share one `run_memory`.
        self._untrimmed = TenantCache[weakref.ref[ProgramSession]](device.run_memory)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: ProgramRun, scope: Scope) -> DeviceTensors:
        tenant, values = params.tenant, dict(inputs)
        pickled: bytes | None = params.pickled
        while pickled is not None:
            parsed = self._parse(tenant, pickled)
            if pickled is not params.pickled:
                values = {name: values[name] for name in (*parsed.inputs, *outputs) if name in values}
                self._between_graphs({name: each for name, each in values.items() if name not in inputs}, scope)
            checked = self._check(tenant, pickled, parsed, values)
            values |= self._run_graph(self._session(tenant, pickled, parsed, checked, scope), checked, values, scope)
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

    def _between_graphs(self, made: DeviceTensors, scope: Scope) -> None:
        if scope.interrupt.requested:
            raise Cause.TIMEOUT.error("it was interrupted")
        if (size := size_of(made)) > (limit := self._limits.run_memory):
            raise Cause.TOO_LARGE.error(f"its steps hold {size} bytes at once; the limit is {limit} (run_memory)")

    def _check(self, tenant: int, pickled: bytes, parsed: _Parsed, values: DeviceTensors) -> Checked:
        operands, key, string_bytes = {}, list[object](), 0
        for name in parsed.inputs:
            tensor, read = values[name], None
            dtype, shape = dtype_of(tensor), tuple(tensor.shape)
            if dtype.hasobject:
                string_bytes += max(map(len, tensor.flat), default=0)
            elif name in parsed.sizing and math.prod(shape) <= rules.MOST_SIZES:
                # The kernel gets the copy, as a client may still be writing to the original.
                read = values[name] = on_host(tensor).copy()
            operands[name] = Operand(dtype, shape, read)
            key += dtype, shape, read is None or read.tobytes()
        checked: Checked | None = self._checks.get(tenant, (pickled, string_bytes, *key))
        if checked is None:
            checked = planning.check(parsed.program, operands, string_bytes, self._limits)
            weight = parsed.weight + len(operands) + _NODES_OF_A_CHECK
            self._checks.put(tenant, (pickled, string_bytes, *key), checked, weight)
        return checked

    def _session(self, tenant: int, pickled: bytes, parsed: _Parsed, checked: Checked, scope: Scope) -> ProgramSession:
        is_large = checked.known_bytes >= _LARGE_BYTES * max(len(checked.protos), 8)
        key = pickled, len(checked.protos), is_large, checked.declared
        if (session := self._sessions.get(tenant, key)) is None:
            began, is_accelerator = time.thread_time(), self._device.is_accelerator
            session = ProgramSession(checked, self._device, is_large, scope.interrupt)
            weight = max(parsed.weight, int((time.thread_time() - began) / _SECONDS_OF_A_NODE))
            weight += _NODES_OF_A_LARGE_SESSION if is_large or is_accelerator else _NODES_OF_A_SESSION
            if session.is_reusable:
                with between_captures() if is_accelerator else contextlib.nullcontext():
                    self._sessions.put(tenant, key, session, weight)
        return session

    def _run_graph(
        self, session: ProgramSession, checked: Checked, values: DeviceTensors, scope: Scope
    ) -> DeviceTensors:
        began = time.perf_counter()
        try:
            return session.run(checked, values, scope)
        finally:
            held = max(checked.known_bytes, int((time.perf_counter() - began) * _BYTES_A_SECOND))
            if self._device.is_accelerator and not checked.knows_all_sizes:
                held = self._device.run_memory
            _trim(self._untrimmed.put(0, reference := weakref.ref(session), reference, held))


def _trim(sessions: list[weakref.ref[ProgramSession]]) -> None:
    for each in sessions:
        if (session := each()) is not None:
            session.runner.trim()
