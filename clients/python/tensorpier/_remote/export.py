"""Exports a torch module to ONNX files, and leaves the module as it was."""

import inspect
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tensorpier._remote.arguments import Example, Structure, Tensors, tensors_of
from tensorpier._remote.attention import TRANSLATIONS
from tensorpier._remote.interface import Interface, output_names
from tensorpier._remote.modules import BatchAxis, FreeAxes
from tensorpier._remote.onnx_files import coarsest_type, write
from tensorpier._remote.probes import TOLERANCES, Probe, make_probes
from tensorpier._remote.quiet import quietly
from tensorpier._remote.shapes import Assumptions, Axes, baked_in, free_axes_of, resized, shapes_with
from tensorpier.protocol.errors import Cause, OdlaError

_LONGEST_REASON = 500
_one_at_a_time = threading.Lock()  # torch's tracer has global state


class Export(NamedTuple):
    """How to call an exported module, and how to check it."""

    interface: Interface
    probes: list[Probe]


class _Flat(torch.nn.Module):
    """The module, as one that takes and returns only tensors."""

    def __init__(self, module: torch.nn.Module, example: Example) -> None:
        super().__init__()
        self.module, self._example = module, example

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return tensors_of(self._example.call(self.module, tensors))


def export(module: Any, given: Any, batch_axis: BatchAxis, free_axes: FreeAxes, path: Path) -> Export:
    module = getattr(module, "_orig_mod", module)  # what torch.compile has wrapped
    title = type(module).__name__
    if not isinstance(module, torch.nn.Module):
        raise Cause.BAD_REQUEST.error(f"a remote module is made from a torch.nn.Module, not from a {title}")
    try:
        if isinstance(module, torch.jit.ScriptModule):
            raise Cause.BAD_REQUEST.error("it is TorchScript; pass the module that it was made from")
        with _one_at_a_time, quietly(), _evaluating(module):
            signature = inspect.signature(module.forward)
            example = Example(signature, given)
            axes = free_axes_of(example.tensors, batch_axis, free_axes)
            run = partial(_run, module, example)
            structure = Structure(run(resized(example.tensors, shapes_with(example.tensors, axes, {}))))
            program = _trace(module, example, axes)
            assert program.exported_program is not None
            assumptions = Assumptions(program.exported_program, axes)
            probes = make_probes(run, example.tensors, axes, assumptions, TOLERANCES[coarsest_type(program.model)])
            write(program, [*example.tensors], output_names(len(structure.labels)), path)
    except OdlaError as error:
        raise error.cause.error(f"cannot export {title}: {error}") from error.__cause__
    return Export(Interface(title, signature, example, axes, assumptions, structure), probes)


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        # The fused kernels of torch's transformer layers have no ONNX form.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Parents first, and by `train`, which a module may override to merge weights.
        for each in reversed(list(module.modules())):
            stack.callback(each.train, each.training)
        module.eval()
        yield


def _run(module: torch.nn.Module, example: Example, tensors: Tensors) -> Any:
    """The module's own answer. One that writes to its buffers is refused, and gets them back."""
    buffers = {name: (buffer, buffer.clone()) for name, buffer in module.named_buffers()}
    result = example.call(module, tensors.values())
    changed = [name for name, (buffer, before) in buffers.items() if not _is_same(buffer, before)]
    for name in changed:
        buffers[name][0].resize_as_(buffers[name][1]).copy_(buffers[name][1])
    if changed:
        raise Cause.BAD_REQUEST.error(f"a call changes its buffer {changed[0]!r}, and an export keeps no state")
    return result


def _is_same(now: torch.Tensor, before: torch.Tensor) -> bool:
    return now.shape == before.shape and (now.is_sparse or bool(((now == before) | (before != before)).all()))


def _trace(module: torch.nn.Module, example: Example, axes: Axes) -> torch.onnx.ONNXProgram:
    # A size of 1 broadcasts, so the tracer would take it for a constant.
    sizes = {group: 2 for own in axes.values() for group in own.values() if group.size == 1}
    tensors = resized(example.tensors, shapes_with(example.tensors, axes, sizes))
    free = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values())
    try:
        with _recurrent_layers_of_any_length():
            flat, args = _Flat(module, example).eval(), tuple(tensors.values())
            program = torch.onnx.export(
                flat, args, dynamic_shapes=(free,), custom_translation_table=TRANSLATIONS, optimize=False, verbose=False
            )
    except torch.onnx.OnnxExporterError as failure:
        cause: BaseException = failure.__cause__ or failure
        if static := re.search(r"static shape of \d+ for dimension \D*\[(\d+)\]\.shape\[(\d+)\]", str(cause)):
            raise baked_in(axes, list(axes)[int(static[1])], int(static[2])) from cause
        hint = "; its free axes of 1 were traced at 2, and batch_axis=None fixes the batch" if sizes else ""
        raise Cause.BAD_REQUEST.error(_reason(cause, hint)) from cause
    assert program is not None and program.exported_program is not None
    if changed := program.exported_program.graph_signature.buffers_to_mutate:
        name = min(changed.values()).removeprefix("module.")
        raise Cause.BAD_REQUEST.error(f"a call changes its buffer {name!r}, and an export keeps no state")
    return program


@contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """The exporter has these loops only for its first stage, and behind a stale cache, so it fixes the length."""
    with ExitStack() as stack:
        for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        stack.enter_context(register_lstm_while_loop_decomposition())
        stack.enter_context(register_gru_while_loop_decomposition())
        yield


def _reason(cause: BaseException, hint: str) -> str:
    if isinstance(cause, GuardOnDataDependentSymNode):
        place = re.search(r'raised this error:\s+File "(.+)", line (\d+)', str(cause))
        where = f", at {place[1]}:{place[2]}" if place else ""
        return f"its Python control flow depends on a tensor's values{where}; use torch.where or torch.cond"
    while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__ is not None:
        cause = cause.__cause__
    first_line = str(cause).strip().partition("\n")[0][:_LONGEST_REASON]
    return f"{type(cause).__name__}: {first_line}{'' if isinstance(cause, torch.onnx.OnnxExporterError) else hint}"
