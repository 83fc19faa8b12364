"""Compiles one program with AOTInductor. Only the compiler's own process imports this."""

import contextlib
import json
import re
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import Dim, ExportedProgram

from tensorpier_server.backends import device_runs, self_check
from tensorpier_server.backends.torch import nodes
from tensorpier_server.backends.torch.archive import placed, read_program
from tensorpier_server.backends.torch.compile_cache import CompileJob
from tensorpier_server.backends.torch.compiled import MANIFEST, CompiledProgram
from tensorpier_server.backends.torch.eager import EagerProgram
from tensorpier_server.backends.torch.interface import Interface
from tensorpier_server.spec.shape_rules import TRACED_FROM, Shapes

# The compiler tunes its code for the example's sizes, though the code takes any.
_EXAMPLE_ROWS = 16


class _Traceable(torch.nn.Module):
    """A program with its weights as buffers, which the compiler folds and packs."""

    def __init__(self, program: EagerProgram, inputs: list[str]) -> None:
        super().__init__()
        self._program, self._inputs = program, inputs
        for slot, value in enumerate(program.arguments):
            if isinstance(value, torch.Tensor):
                self.register_buffer(f"weight{slot}", value)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        weights = [getattr(self, f"weight{slot}", value) for slot, value in enumerate(self._program.arguments)]
        return tuple(self._program.compute(weights, dict(zip(self._inputs, inputs, strict=True))).values())


@torch.no_grad()
def compile_package(job: CompileJob, package: Path) -> None:
    device = torch.device(job.device.torch_device or "cpu")
    torch.get_device_module(device.type).set_device(device)
    torch.set_num_threads(job.device.threads)
    torch.backends.cudnn.allow_tf32 = not job.device.exact_fp32
    torch.backends.cuda.enable_cudnn_sdp(False)
    interface = Interface(read_program(job.file.path, str(device)))
    interface.fixed = placed(interface.fixed, str(device))
    program = EagerProgram(interface, device, job.rewrites, stoppable=False)

    def probe(shapes: Shapes) -> dict[str, torch.Tensor]:
        drawn = self_check.probe(interface.signature, shapes, 0)
        return {name: device_runs.to_torch(array).to(device) for name, array in drawn.items()}

    small = interface.sizes.probe_shapes()
    example = probe(interface.sizes.example(_EXAMPLE_ROWS) or small[0])
    outputs = list(program(probe(small[0])))
    free = [
        {axis: Dim.AUTO for axis, size in enumerate(spec.dims()) if size < 0}
        for spec in interface.signature.inputs.values()
    ]
    traced = torch.export.export(
        _Traceable(program, list(example)), tuple(example.values()), dynamic_shapes=(tuple(free),)
    )
    settings: dict[str, Any] = {"freezing": True, "aot_inductor.precompile_headers": False, "compile_threads": 1}
    if device.type == "cpu":
        settings["post_grad_custom_pre_pass"] = _pack_convolutions
    with mock.patch.object(torch._C, "_select_conv_backend", partial(_at_example_sizes, torch._C._select_conv_backend)):
        torch._inductor.aoti_compile_and_package(traced, package_path=str(package), inductor_configs=settings)

    with zipfile.ZipFile(package, "a") as archive:
        if any(
            name.endswith(".wrapper.json") and json.loads(archive.read(name))["nodes"] for name in archive.namelist()
        ):
            raise NotImplementedError("it has an op that compiled code cannot call directly")
        manifest = {"inputs": list(example), "outputs": outputs, "condition": _condition(traced, example)}
        archive.writestr(MANIFEST, json.dumps(manifest))
    # Should the code crash, it does so here and not in the worker.
    compiled = CompiledProgram(package, device)
    for shapes in filter(compiled.takes, [*small, *filter(None, [interface.sizes.example(1)])]):
        for output in compiled(probe(shapes)).values():
            output.cpu()


def _at_example_sizes(select_backend: Callable[..., Any], x: torch.Tensor, *others: Any, **options: Any) -> Any:
    """Tracing asks which kernel a convolution would use, only to predict its layout. The answer turns on whether there
    are 16 rows, and must not become a condition on the compiled code."""
    shape_env = getattr(getattr(x, "fake_mode", None), "shape_env", None)
    with shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
        return select_backend(x, *others, **options)


def _pack_convolutions(graph: torch.fx.Graph) -> None:
    """Puts weights in oneDNN's layout. With a free batch size Inductor leaves that to every run."""
    module, mkldnn = graph.owning_module, torch.ops.mkldnn
    assert module is not None
    for node in graph.find_nodes(op="call_function", target=mkldnn._convolution_pointwise.default):
        x, weight, _, *geometry = node.args[:7]
        if weight.op == "get_attr" and len(weight.users) == 1 and not getattr(module, weight.target).is_mkldnn:
            sizes = [size if isinstance(size, int) else size.node.hint for size in x.meta["val"].shape]
            with unset_fake_temporarily():
                packed = mkldnn._reorder_convolution_weight(getattr(module, weight.target), *geometry, sizes)
            delattr(module, weight.target)
            module.register_buffer(weight.target, packed)


def _condition(traced: ExportedProgram, example: Mapping[str, torch.Tensor]) -> str:
    """All that tracing and compiling assumed about sizes, as code for `shape_rules.evaluate`."""
    values = [node.meta["val"] for node in nodes.placeholders(traced.graph_module)[-len(example) :]]
    sizes: dict[str, Any] = {
        f"shape[{name!r}][{axis}]": size
        for name, value in zip(example, values, strict=True)
        for axis, size in enumerate(value.shape)
    }
    free = {code: size for code, size in sizes.items() if not isinstance(size, int) and size.node.expr.free_symbols}
    conditions = [f"{code} == {int(size)}" for code, size in sizes.items() if code not in free]
    if free:
        shape_env, codes = next(iter(free.values())).node.shape_env, list(free)
        guards = shape_env.produce_guards_expression(list(free.values()), ignore_static=False) or "True"
        conditions += re.sub(r"L\['t(\d+)'\]", lambda found: codes[int(found[1])], guards).split(" and ")
    # torch traces no size under 2. A batch of 1 is too common to leave out, so the self-check tries it.
    relaxed = {f"{TRACED_FROM} <= {code}": f"1 <= {code}" for code in free if code.endswith("[0]")}
    return " and ".join(relaxed.get(each, each) for each in conditions) or "True"
