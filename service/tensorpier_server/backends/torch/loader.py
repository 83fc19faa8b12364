"""Loads a `torch.export` or TorchScript file, and describes it. That can run code, so the file is the operator's."""

import importlib
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

from tensorpier.protocol.errors import Cause
from tensorpier_server.common.releases import require_release
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.file_formats import Format, format_of
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.runners import FinishLoad, Runner

_OLDEST_FOR_PROGRAMS = (2, 9)

# torch reads one program at a time, and its modules cannot be imported from two threads at once.
loading_lock = threading.Lock()


def load(file: ModelFile, options: ModelOptions, device: Device) -> tuple[Runner, Description]:
    return _read(file, options, device, in_place=False)()


def prepare(file: ModelFile, options: ModelOptions, device: Device) -> FinishLoad:
    """On the CPU the model will run on the file's own pages, as copying its weights would be most of the outage."""
    return _read(file, options, device, in_place=not device.is_accelerator)


def _read(file: ModelFile, options: ModelOptions, device: Device, in_place: bool) -> FinishLoad:
    if (found := format_of(file.path)) is Format.PICKLE:
        raise Cause.BAD_REQUEST.error(
            f"{file.path.name} is a pickled checkpoint or state_dict, not a model that can run without its source; "
            "save the model with torch.export.save or torch.jit.save"
        )
    with loading_lock:
        torch = _import_torch(file.path, options.op_libraries)
        if found is Format.TORCHSCRIPT:
            from tensorpier_server.backends.torch.script import loading

            return partial(loading.load, file.path, options, device)  # torch cannot read it without its weights
        require_release(torch, _OLDEST_FOR_PROGRAMS, "a program from torch.export")
        from tensorpier_server.backends.torch.archive import placed, read_program
        from tensorpier_server.backends.torch.interface import Interface
        from tensorpier_server.backends.torch.nodes import calls, lacks_cpu_kernel
        from tensorpier_server.backends.torch.rows import prove_rows
        from tensorpier_server.backends.torch.runner import ProgramRunner

        torch_device = device.torch_device or "cpu"
        interface = Interface(read_program(file.path, torch_device))
        moved_to_cpu = torch_device == "cpu" != interface.exported_on
        if moved_to_cpu and (node := next(filter(lacks_cpu_kernel, calls(interface.module)), None)):
            raise Cause.NOT_OFFERED.error(
                f"{file.path.name} was exported on {interface.exported_on} and calls {node.target}, which torch lacks "
                "on the CPU; export it on the CPU, or without run_decompositions"
            )
        proof = prove_rows(interface)
        description = Description(
            interface.signature,
            proof.verdict,
            proof.reason,
            file.backend,
            {"torch_device": torch_device},
            interface.sizes.rules,
        )

    def finish() -> tuple[Runner, Description]:
        """Outside the lock, since its self-check runs the model."""
        interface.fixed = placed(interface.fixed, torch_device, in_place)
        runner = ProgramRunner(interface, description, file, options, device)
        return runner, description._replace(loaded_bytes=runner.fast_paths.weight_bytes)

    return finish


def _import_torch(path: Path, op_libraries: Sequence[str]) -> ModuleType:
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as failure:
        raise Cause.LIBRARY_FAILED.error(
            f"{path.name} needs PyTorch, which cannot be imported ({failure}); "
            "install it with: pip install 'tensorpier[torch]'"
        ) from None
    for library in op_libraries:
        try:
            torch.ops.load_library(library)
        except OSError as failure:
            reason = failure.__cause__ or failure
            raise Cause.LIBRARY_FAILED.error(f"its op library {library!r} cannot be loaded: {reason}") from None
    return torch
