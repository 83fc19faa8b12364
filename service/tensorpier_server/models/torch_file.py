"""The recipe that the worker follows to load a `torch.export` file. That can run code: it is the operator's."""

import importlib
import threading
from dataclasses import dataclass
from pathlib import Path

from tensorpier.protocol.errors import Cause
from tensorpier_server.models.description import PYTORCH, Description, require_unchanged
from tensorpier_server.targets import Device, Runner

SUFFIX = ".pt2"

# torch reads one program at a time, and its modules cannot be imported from two threads at once.
_loading = threading.Lock()


@dataclass(frozen=True)
class TorchFile:
    path: Path
    fingerprint: tuple[int, int, int]
    size: int
    cuda_graphs: bool = True

    def load(self, device: Device) -> tuple[Runner, Description]:
        with _loading:
            self._import_torch()
            from tensorpier_server.models.exported.archive import read_program
            from tensorpier_server.models.exported.interface import Interface
            from tensorpier_server.models.exported.rows import prove_rows
            from tensorpier_server.models.exported.runner import ProgramRunner
            from tensorpier_server.models.rows import RowVerdict

            require_unchanged(self.path, self.fingerprint)
            torch_device = device.torch_device or "cpu"
            program = read_program(self.path, torch_device)
            interface = Interface(program)
            proof = prove_rows(interface)
            return ProgramRunner(interface, device, self.cuda_graphs), Description(
                interface.signature,
                proof.verdict is RowVerdict.INDEPENDENT,
                proof.verdict is RowVerdict.MIXED,
                proof.reason,
                PYTORCH,
                {"torch_device": torch_device},
                interface.sizes.rules,
            )

    def _import_torch(self) -> None:
        try:
            importlib.import_module("torch")
        except (ImportError, OSError) as failure:
            raise Cause.LIBRARY_FAILED.error(
                f"{self.path.name} needs PyTorch, which cannot be imported ({failure}); "
                "install it with: pip install 'tensorpier[torch]'"
            ) from None
