"""A session of ONNX Runtime for a checked program."""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import onnx
from onnx import helper

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.backends.onnx import adapting, editing, guards
from tensorpier_server.backends.onnx.guards import Guards
from tensorpier_server.backends.onnx.ops.hardening import BY_ZERO, harden
from tensorpier_server.backends.onnx.ops.inference import tensor_of, type_names, value_info
from tensorpier_server.backends.onnx.ops.planning import Checked
from tensorpier_server.backends.onnx.ops.tensors import on_device, on_host
from tensorpier_server.backends.onnx.runner import OnnxRunner
from tensorpier_server.backends.onnx.source import ModelSource
from tensorpier_server.spec.backends import ONNX_RUNTIME
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile
from tensorpier_server.spec.onnx_programs import Operand, every_node, values_read
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.spec.tensors import DeviceTensors

_IR_VERSION = 10
# No limit or interrupt reaches the first. The second turns 1 / x * y into y / x, for integers too.
_UNSAFE_OPTIMIZERS = "ConstantFolding;DivMulFusion"
_NO_KERNEL = re.compile(r"Could not find an implementation|Failed to find kernel")
_NODE = re.compile(r"node_(\d+)_")
_FAILED_NODE = re.compile(r"the \S+ node (?:'.*?' )?failed: ")

T = TypeVar("T")


class ProgramSession:
    """Takes inputs of any size, with the types and ranks that it was made for."""

    def __init__(self, checked: Checked, device: Device, is_large: bool, interrupt: Interrupt) -> None:
        """It has threads and optimizers only if it `is_large`, as they take longer to start than a small run does."""
        self._device, self._is_large = device, is_large
        program = checked.program
        self._nodes = list(every_node(program.nodes))
        self._dtypes = {name: operand.dtype for name, operand in checked.known.items()}
        read = values_read(program.nodes)
        # A session's generator would go on from where the last call left it.
        self.is_reusable = not any("seed" in node.attributes for node in self._nodes)
        graph = helper.make_graph(
            checked.protos,
            "ops",
            [value_info(*each) for each in checked.declared],
            [value_info(name, self._dtypes[name], None) for name in program.outputs],
            [tensor_of(program.constants[name], name) for name in read if name in program.constants],
        )
        numbers = {node.outputs[0]: number for number, node in enumerate(self._nodes)}
        for proto in editing.all_nodes(graph.node):
            proto.name = f"node_{numbers[proto.output[0]]}_"
        # The session also serves other values of its inputs.
        harden(
            graph,
            {**checked.known, **{name: Operand(dtype, None) for name, dtype, _ in checked.declared}},
            checked.opsets.get("", 0),
        )
        opsets = [helper.make_opsetid(*each) for each in checked.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        adapting.replace_missing_locales(model)
        try:
            self.runner = OnnxRunner(_source(model, checked, is_large, interrupt), device, {}, wants_a_pool=is_large)
        except OdlaError as error:
            raise self._explain(error) from None

    def run(self, checked: Checked, values: DeviceTensors, scope: Scope) -> DeviceTensors:
        earlier = len(scope.checks)
        results = self._explaining(self._run, checked, {name: values[name] for name, _, _ in checked.declared}, scope)
        scope.checks[earlier:] = [partial(self._explaining, check) for check in scope.checks[earlier:]]
        return results

    def _run(self, checked: Checked, inputs: DeviceTensors, scope: Scope) -> DeviceTensors:
        runner, outputs = self.runner, checked.program.outputs
        if runner.on_device:
            tensors = {name: on_device(tensor, self._device) for name, tensor in inputs.items()}
            return runner.run(tensors, outputs, None, scope)
        arrays = {name: on_host(tensor) for name, tensor in inputs.items()}
        results = {name: checked.known[name] for name in outputs}
        if self._is_large and runner.can_write_in_place and all(each.is_definite for each in results.values()):
            places = {name: scope.allocate(each.shape or (), each.dtype) for name, each in results.items()}
            try:
                return runner.run_into(arrays, places, scope.interrupt)
            except OdlaError as error:
                if "shape verification failed" not in str(error):  # a kernel may disagree with ONNX's inference
                    raise
        return runner.run_on_host(arrays, outputs, scope.interrupt)

    def _explaining(self, call: Callable[..., T], *arguments: object) -> T:
        try:
            return call(*arguments)
        except OdlaError as error:
            raise self._explain(error) from None

    def _explain(self, error: OdlaError) -> OdlaError:
        """Names the step, and leaves out ONNX Runtime's own names."""
        text = str(error)
        found = [int(number) for number in _NODE.findall(text) if int(number) < len(self._nodes)]
        plain = _FAILED_NODE.sub("", text)
        error = type(error)(error.cause, re.sub(r" '?node_\d+_'?", "", plain)[:1000])
        if not found and len(self._nodes) > 1:
            first, last = self._nodes[0].step, self._nodes[-1].step
            return type(error)(error.cause, f"one of the steps from {first!r} to {last!r}: {error}")
        node = self._nodes[found[-1] if found else 0]
        if BY_ZERO in text:
            error = Cause.BAD_REQUEST.error("an integer is divided by zero")
        elif _NO_KERNEL.search(text):
            types = type_names(self._dtypes[name] for name in (*node.inputs, *node.outputs) if name)
            error = Cause.BAD_DTYPE.error(f"ONNX Runtime has no kernel for it with {types} at opset {node.opset}")
        return node.blamed(error)


def _source(model: onnx.ModelProto, checked: Checked, optimizes: bool, interrupt: Interrupt) -> ModelSource:
    nodes = editing.every_node(model)
    added = Guards()
    if guards.has_lookups(nodes, editing.opset_of(model)):
        added = guards.add_guards(model, secrets.token_hex(6), trusts_constants=False)
    data = model.SerializeToString()

    class InMemory(ModelSource):
        @contextlib.contextmanager
        def opened(self, options: Any, guarded: bool) -> Iterator[tuple[Path | bytes, Guards]]:
            options.add_session_config_entry("optimization.disable_specified_optimizers", _UNSAFE_OPTIMIZERS)
            if not optimizes:
                options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
            interrupt.on_request(partial(options.set_load_cancellation_flag, True))
            yield data, added

    file = ModelFile(ONNX_RUNTIME, Path("a graph of ops"), len(data))
    scalars = frozenset(name for name, _, shape in checked.declared if not shape)
    return InMemory(file, (), scalars, frozenset(node.op_type for node in nodes), False, False, (), "")
