"""The recipes that the worker follows to size up and load an ONNX file, and what it reports back."""

import importlib
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.models.description import ONNX_RUNTIME, Description, fingerprint, require_unchanged
from tensorpier_server.targets import Device, Runner

if TYPE_CHECKING:
    import onnx


def import_engine() -> None:
    """Import what a load needs, while the server process is still busy starting."""
    for module in ("onnx_engine", "onnx_outline", "rows"):
        importlib.import_module(f"{__package__}.{module}")


def _read(path: Path) -> tuple["onnx.ModelProto", list[str]]:
    # The server process also imports this module, and should not pay for onnx.
    from tensorpier_server.models.onnx_outline import external_files, read_outline

    outline = read_outline(path)
    return outline, external_files(outline)


@dataclass(frozen=True)
class OnnxSize:
    """Asks for the bytes of a model's files, external weights included."""

    path: Path

    def load(self, device: Device) -> tuple[None, int]:
        files = [self.path, *(self.path.parent / name for name in _read(self.path)[1])]
        return None, sum(fingerprint(file)[1] for file in files)


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    fingerprint: tuple[int, int, int]
    size: int
    uploaded_weights: frozenset[str] | None = None  # for an upload, the external files that it must name, and no more

    def load(self, device: Device) -> tuple[Runner, Description]:
        from tensorpier_server.models.onnx_engine import OnnxRunner
        from tensorpier_server.models.rows import RowVerdict, prove_rows

        require_unchanged(self.path, self.fingerprint)
        outline, external = _read(self.path)
        if self.uploaded_weights is not None:
            _confine({posixpath.normpath(name) for name in external}, self.uploaded_weights)
        scalars = {
            value.name
            for value in (*outline.graph.input, *outline.graph.output)
            if value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim
        }
        runner = OnnxRunner(self.path, external, self.size, device, scalars)
        proof = prove_rows(outline)
        verdict = proof.verdict
        return runner, Description(
            runner.signature,
            verdict is RowVerdict.INDEPENDENT,
            verdict is RowVerdict.MIXED,
            proof.reason,
            ONNX_RUNTIME,
            {"execution_provider": runner.provider.name},
        )


def _confine(named: set[str], uploaded: frozenset[str]) -> None:
    if outside := named - uploaded:
        raise Cause.BAD_REQUEST.error(
            f"it names the external data {quoted(min(outside))}, which is outside the upload; "
            "upload a folder that holds the model and its weights"
        )
    if unused := uploaded - named:
        raise Cause.BAD_REQUEST.error(
            f"{quoted(min(unused))} is not a model, its config, its labels or weights that it names"
        )
