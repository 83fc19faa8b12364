"""The recipe that the worker follows to load an ONNX file, and what it reports back."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause
from tensorpier_server.models.signature import Signature
from tensorpier_server.targets import Device, Runner


class Description(NamedTuple):
    signature: Signature
    rows_proved: bool
    rows_mixed: bool
    rows_reason: str  # the node that stopped the proof


def fingerprint(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError as failure:
        raise Cause.NOT_FOUND.error(f"cannot read {path}: {failure.strerror}") from None
    return status.st_ino, status.st_size, status.st_mtime_ns


def import_engine() -> None:
    """Import what a load needs, while the server process is still busy starting."""
    for module in ("onnx_engine", "onnx_outline", "rows"):
        importlib.import_module(f"{__package__}.{module}")


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    fingerprint: tuple[int, int, int]
    memory_limit: int

    def load(self, device: Device) -> tuple[Runner, Description]:
        # The server process also imports this module, and should not pay for these.
        from tensorpier_server.models.onnx_engine import OnnxRunner
        from tensorpier_server.models.onnx_outline import external_files, read_outline
        from tensorpier_server.models.rows import RowVerdict, prove_rows

        # Another file at this path would not be the one whose signature and proof the server holds.
        if fingerprint(self.path) != self.fingerprint:
            raise Cause.UNAVAILABLE.error(f"{self.path.name} changed on disk")
        try:
            outline = read_outline(self.path)
        except (ValueError, OSError) as failure:
            raise Cause.BAD_REQUEST.error(f"cannot read {self.path.name}: {failure}") from None
        self._check_size([self.path, *(self.path.parent / name for name in external_files(outline))])
        scalars = {
            value.name
            for value in (*outline.graph.input, *outline.graph.output)
            if value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim
        }
        runner = OnnxRunner(self.path, device, scalars)
        proof = prove_rows(outline)
        verdict = proof.verdict
        return runner, Description(
            runner.signature, verdict is RowVerdict.INDEPENDENT, verdict is RowVerdict.MIXED, proof.reason
        )

    def _check_size(self, files: list[Path]) -> None:
        size = sum(fingerprint(file)[1] for file in files)
        if size > self.memory_limit:
            raise Cause.TOO_LARGE.error(
                f"its files are {size} bytes, and the device has {self.memory_limit} (device_memory)"
            )
