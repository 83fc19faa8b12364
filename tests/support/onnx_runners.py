"""ONNX runners in the test's own process."""

import numpy as np
import onnx

from tensorpier_server.backends.onnx import loader
from tensorpier_server.registry.file_changes import stamps_under
from tensorpier_server.spec.backends import ONNX_RUNTIME
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Scope

CPU = Device("cpu", "cpu", 1, 2**30, 2**26)


def load_file(path, device=CPU, uploaded=None, **options):
    file = ModelFile(ONNX_RUNTIME, path, path.stat().st_size, uploaded, str(path), repr(stamps_under([path.parent])))
    runner, description = loader.load(file, ModelOptions(**options), device)
    runner.outputs = tuple(description.signature.outputs)
    return runner


def load_model(built, folder, device=CPU, **options):
    onnx.save(built, path := folder / "model.onnx")
    return load_file(path, device, **options)


def run(runner, **inputs):
    scope = Scope(Interrupt(), np.empty, PrepackCache())
    outputs = runner.run(inputs, runner.outputs, None, scope)
    scope.verify()
    return outputs
