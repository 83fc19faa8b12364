"""The registry of backends: which model runtimes there are, and which files and configs each takes.

A backend is a row here and a package under `backends/`. Its `loader.py`, which only workers import, is a
`BackendLoader`. Other code reads a row's fields, and never asks which row it is.
"""

import pkgutil
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol import computations
from tensorpier_server.spec.file_formats import Format, format_of
from tensorpier_server.spec.python_files import defines_a_model


class Backend(NamedTuple):
    """A kind of model. `platform` and `name` are what a Triton config calls it in `platform` and `backend`."""

    platform: str
    name: str
    suffix: str = ""  # of its files
    package: str = ""  # under `backends/`; empty for graphs of other models, which the engine runs
    title: str = ""  # in messages, as in "ONNX models"
    aliases: tuple[str, ...] = ()  # further names that a config may use
    takes_uploads: bool = False  # loading its files runs no code of theirs, so clients may send them
    weights_finder: str = ""  # MODULE:FUNCTION that lists the further files that a model names; it runs in any process
    names_by_position: bool = False  # a config may name tensors by their position, as in INPUT__0
    built_per_device: bool = False  # its library may lack the device, which its loader's `check_device` tells
    compiles: bool = False  # it honours `compile`
    own_processes: bool = False  # each instance is a process, and a snapshot holds the model's whole folder
    prepares: bool = False  # its loads are slow, and its loader's `prepare` lets a standby worker do most of one ahead
    other_suffixes: tuple[str, ...] = ()  # of further formats, which its loader tells by their contents
    file_name: str = ""  # its models are folders, for each of which the file of this name stands

    @property
    def runs_code(self) -> bool:
        """Whether a file that it loads can run code of its own."""
        return bool(self.package) and not self.takes_uploads

    def external_files(self, model: Path) -> list[str]:
        """The files that a model names, relative to its folder. They are downloaded with it, and count in its size."""
        return list(pkgutil.resolve_name(self.weights_finder)(model)) if self.weights_finder else []


ONNX_RUNTIME = Backend(
    "onnxruntime_onnx",
    "onnxruntime",
    ".onnx",
    "onnx",
    "ONNX",
    takes_uploads=True,
    weights_finder="tensorpier_server.spec.onnx_outline:external_files_of",
    built_per_device=True,
    other_suffixes=(".ort",),
)
PYTORCH = Backend(
    "pytorch_export",
    "pytorch",
    ".pt2",
    "torch",
    "PyTorch",
    aliases=("pytorch_libtorch", "pytorch_pt2", "torch_export", "torch"),
    names_by_position=True,
    compiles=True,
    prepares=True,
    other_suffixes=(".pt",),
)
# How the PyTorch backend describes a TorchScript model, whose loader gives the tensors their config's names.
TORCHSCRIPT = PYTORCH._replace(
    platform="pytorch_libtorch", title="TorchScript", names_by_position=False, compiles=False
)
PYTHON = Backend("python", "python", ".py", "python", "Python", own_processes=True)
TRANSFORMERS = Backend(
    "transformers", "transformers", "", "transformers", "Hugging Face", prepares=True, file_name="config.json"
)
ENSEMBLE = Backend("ensemble", "")
COMPUTATION = Backend("tensorpier_computation", "", computations.SUFFIX)

BACKENDS = (ONNX_RUNTIME, PYTORCH, PYTHON, TRANSFORMERS, COMPUTATION, ENSEMBLE)
# It takes the files whose suffix is no backend's.
DEFAULT_BACKEND = BACKENDS[0]
BY_NAME = {name: each for each in BACKENDS for name in (each.platform, each.name, *each.aliases) if name}
# A file with one of these often lies beside a model that was made from it or that reads it, and then gives way to that.
OTHER_SUFFIXES = {suffix: each for each in BACKENDS for suffix in each.other_suffixes}
# In order of preference.
BY_SUFFIX = {each.suffix: each for each in BACKENDS if each.suffix} | OTHER_SUFFIXES
_BY_FILE_NAME = {each.file_name: each for each in BACKENDS if each.file_name}


def backend_for(file: Path, configured: Backend | None = None) -> Backend:
    """The backend that loads a file: the one that its config names, or else its name or suffix, or else the default."""
    return configured or _BY_FILE_NAME.get(file.name) or BY_SUFFIX.get(file.suffix.lower(), DEFAULT_BACKEND)


def is_model_file(file: Path) -> bool:
    """Whether a file that no config names is a model. Checkpoints and scripts share a suffix with models."""
    suffix = file.suffix.lower()
    if suffix == ".pt":
        return format_of(file) is Format.TORCHSCRIPT
    return defines_a_model(file) if suffix == PYTHON.suffix else suffix in BY_SUFFIX
