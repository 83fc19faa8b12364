"""Loads and runs a package that the compiler made.

It calls AOTInductor's C interface itself. torch's own loader holds the GIL throughout a load and a run, which would
stall the worker's other lane, and it leaves a copy of the weights in the temporary folder when a worker is killed.
"""

import contextlib
import ctypes
import json
import shutil
import tempfile
import threading
import weakref
import zipfile
from _ctypes import dlclose
from collections.abc import Mapping
from ctypes import c_char_p, c_size_t, c_void_p
from pathlib import Path, PurePath
from typing import Any

import torch

from tensorpier_server.spec.shape_rules import Rule, Shapes

# Our member of the package: the names of its inputs and outputs, and a condition on shapes that its code assumes.
MANIFEST = "tensorpier.json"
_LANES = 2

_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class CompiledProgram:
    """A program as native code. It keeps nothing of the package's file, which may then be replaced or deleted."""

    def __init__(self, package: Path, device: torch.device) -> None:
        folder = Path(tempfile.mkdtemp(prefix="tensorpier-"))
        self._on_cuda = device.type == "cuda"
        try:
            manifest = _unpack(package, folder)
            (file,) = folder.glob("*.so")
            library, self._container = ctypes.CDLL(str(file)), c_void_p()
            copies = c_size_t(1 if self._on_cuda else _LANES)  # they share the weights
            create = library.AOTInductorModelContainerCreateWithDevice
            if create(ctypes.byref(self._container), copies, str(device).encode(), bytes(folder)):
                raise RuntimeError("the compiled model could not be created")
            file.unlink()
        except BaseException:
            shutil.rmtree(folder)
            raise
        if not self._on_cuda:  # CUDA kernels are read from it at their first launch
            shutil.rmtree(folder)
        weakref.finalize(self, _unload, library, self._container, folder).atexit = False
        self._inputs: list[str] = manifest["inputs"]
        self._outputs: list[str] = manifest["outputs"]
        self.assumed = Rule(manifest["condition"], (), "")
        # The thread-safe entry point records CUDA events, which a capture forbids. Launching is brief, so lanes queue.
        self._run = library["AOTInductorModelContainerRun" + "SingleThreaded" * self._on_cuda]
        self._run.argtypes = [c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p]
        self._launching = threading.Lock() if self._on_cuda else contextlib.nullcontext()

    def takes(self, shapes: Shapes) -> bool:
        """The code itself does not check its inputs' shapes."""
        return self.assumed.holds(shapes)

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(
            [inputs[name].contiguous() for name in self._inputs]
        )
        given = (c_void_p * len(capsules))(*[_pointer_of(capsule, None) for capsule in capsules])  # the run frees them
        made = (c_void_p * len(self._outputs))()
        stream = torch.cuda.current_stream().cuda_stream if self._on_cuda else None
        with self._launching:
            failed = self._run(self._container, given, len(given), made, len(made), stream, None)
        if failed:
            raise RuntimeError("the compiled model failed")
        tensors = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(
            [_capsule_of(each, None, None) for each in made]
        )
        return dict(zip(self._outputs, tensors, strict=True))


def _unpack(package: Path, folder: Path) -> Any:
    """Returns the manifest. Reading a member checks its CRC, so a damaged package raises."""
    with zipfile.ZipFile(package) as archive:
        for name in archive.namelist():
            if PurePath(name).suffix in (".so", ".cubin", ".fatbin", ".hsaco"):
                with archive.open(name) as source, (folder / PurePath(name).name).open("wb") as copy:
                    shutil.copyfileobj(source, copy)
        return json.loads(archive.read(MANIFEST))


def _unload(library: ctypes.CDLL, container: c_void_p, folder: Path) -> None:
    library.AOTInductorModelContainerDelete(container)
    dlclose(library._handle)
    shutil.rmtree(folder, ignore_errors=True)
