"""The registry of backends: which model runtimes there are, and which files and configs each takes.

A backend's code is in `backends/PACKAGE/loader.py`, which only workers import. That module is a `BackendLoader`.
"""

from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol import computations


class Backend(NamedTuple):
    """A kind of model. `platform` and `name` are what a Triton config calls it in `platform` and `backend`."""

    platform: str
    name: str
    suffix: str = ""  # of its files
    package: str = ""  # under `backends/`; empty for graphs of other models, which the engine runs
    aliases: tuple[str, ...] = ()  # further names that a config may use
    takes_uploads: bool = False  # loading its files runs no code of theirs, so clients may send them
    external_weights: bool = False  # a file may name others, which count towards its size


ONNX_RUNTIME = Backend("onnxruntime_onnx", "onnxruntime", ".onnx", "onnx", takes_uploads=True, external_weights=True)
PYTORCH = Backend(
    "pytorch_export", "pytorch", ".pt2", "torch", aliases=("pytorch_libtorch", "pytorch_pt2", "torch_export", "torch")
)
ENSEMBLE = Backend("ensemble", "")
COMPUTATION = Backend("tensorpier_computation", "", computations.SUFFIX)

# The first takes the files that no other claims.
BACKENDS = (ONNX_RUNTIME, PYTORCH, COMPUTATION, ENSEMBLE)
BY_NAME = {name: each for each in BACKENDS for name in (each.platform, each.name, *each.aliases) if name}
BY_SUFFIX = {each.suffix: each for each in BACKENDS if each.suffix}


def backend_for(file: Path, configured: Backend | None = None) -> Backend:
    """The backend that loads a file: the one that its suffix or its config names, or else the default."""
    by_suffix = BY_SUFFIX.get(file.suffix.lower(), BACKENDS[0])
    return configured if configured is not None and by_suffix is BACKENDS[0] else by_suffix
