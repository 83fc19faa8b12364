"""Reads a TorchScript archive. torch's reader of those has its own unpickler, which calls no Python."""

import contextlib
import importlib
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.torch.failures import first_line
from tensorpier_server.devices.torch_errors import device_fault

_WEIGHT = re.compile(r"[^/]+/(data|constants)/\d+")
_UNKNOWN_OP = re.compile(r"Unknown builtin op: ((\w+)::\w+)")
# Triton's backend is linked with it, so that its models use these ops without saying so.
_LINKED_LIBRARY = "torchvision"

warnings.filterwarnings("ignore", "`torch.jit.load` is", DeprecationWarning)


def read_module(path: Path, device: torch.device) -> Any:
    """With its weights on `device`, wherever they were when it was saved."""
    try:
        module = _load(path, device)
    except (RuntimeError, ValueError, IndexError, torch.jit.Error) as failure:
        if found := _UNKNOWN_OP.search(str(failure)):
            cure = f"install {_LINKED_LIBRARY}" if found[2] == _LINKED_LIBRARY else "name its library in the config"
            raise Cause.NOT_OFFERED.error(f"{path.name} calls the unknown op {found[1]}; {cure}") from None
        raise device_fault(failure) or Cause.BAD_REQUEST.error(
            f"torch {torch.__version__} cannot read {path.name} as TorchScript: {first_line(failure)}"
        ) from None
    if not module._c._has_method("forward"):
        raise Cause.BAD_REQUEST.error(f"the module in {path.name} has no method named forward")
    return module.eval()


def traced_examples(path: Path) -> dict[int, tuple[torch.dtype, list[int]]]:
    """The type and shape of each tensor argument that it was traced with, by position, if the file has kept them."""
    with zipfile.ZipFile(path) as archive:
        if not any(name.endswith("/traced_inputs.pkl") for name in archive.namelist()):
            return {}
    try:
        _, *arguments = _load(path, torch.device("cpu"), _restore_shapes=True).graph.inputs()
    except (RuntimeError, ValueError, IndexError, AttributeError, torch.jit.Error):
        return {}
    known = {at: value.type() for at, value in enumerate(arguments) if value.isCompleteTensor()}
    return {at: (each.dtype(), each.sizes()) for at, each in known.items()}


def weight_bytes(path: Path) -> int:
    """Each of these records becomes one storage, those of packed weights included, which Python cannot see."""
    with zipfile.ZipFile(path) as archive:
        return sum(each.file_size for each in archive.infolist() if _WEIGHT.fullmatch(each.filename))


def _load(path: Path, device: torch.device, **options: bool) -> Any:
    load: Any = torch.jit.load
    try:
        return load(path, device, **options)
    except RuntimeError as failure:
        if (found := _UNKNOWN_OP.search(str(failure))) is None or found[2] != _LINKED_LIBRARY:
            raise
    with contextlib.suppress(ImportError):
        importlib.import_module(_LINKED_LIBRARY)
    return load(path, device, **options)
