"""tensorpier and Triton, each serving some exports from a model repository of its own."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import servers

BATCHING = "max_batch_size: 128\ndynamic_batching { }\n"

_IMAGE = 'input { name: "x" data_type: TYPE_FP32 dims: [ 3, 224, 224 ] }\n'
_TOKENS = 'input {{ name: "{}" data_type: TYPE_INT64 dims: [ -1 ] allow_ragged_batch: true }}\n'
_OUTPUT = 'output { name: "y" data_type: TYPE_FP32 dims: [ -1 ] }\n'


def parameters(**values):
    """As lines of a config.pbtxt."""
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{each}" }} }}\n' for key, each in values.items()
    )


def torch_device(device):
    """torch's name for one of the server's devices."""
    return f"cuda:{device.partition(':')[2] or 0}" if device.startswith("nvidia") else "cpu"


@contextlib.contextmanager
def tensorpier(models, device):
    """`models` gives each name's export, and its config.pbtxt or an empty string."""
    with tempfile.TemporaryDirectory() as folder:
        for name, (export, config) in models.items():
            (_version_folder(folder, name, config) / f"model{export.suffix}").symlink_to(export.path)
        with servers.tensorpier("--models", folder, "--device", device) as server:
            yield server


@contextlib.contextmanager
def triton(models, device):
    """`models` gives each name's export. A GPU gets two instances of each, so one runs while the other copies."""
    on = torch_device(device)
    instances = f"instance_group {{ count: {1 if on == 'cpu' else 2} kind: KIND_CPU }}\n"
    with tempfile.TemporaryDirectory() as folder:
        for name, export in models.items():
            inputs = ["x", "mask"] if export.is_text else ["x"]
            declared = "".join(map(_TOKENS.format, inputs)) if export.is_text else _IMAGE
            version = _version_folder(folder, name, f'backend: "python"\n{BATCHING}{declared}{_OUTPUT}{instances}')
            shutil.copy(Path(__file__).with_name("triton_program.py"), version / "model.py")
            path = [str(servers.TRITON_PACKAGES), *sys.path]
            settings = {"path": path, "file": str(export.path), "device": on, "inputs": inputs}
            (version / "settings.json").write_text(json.dumps(settings))
        # A batch of images needs more shared memory than the backend starts with.
        with servers.triton(folder, f"--backend-config=python,shm-default-byte-size={128 << 20}") as server:
            yield server


def _version_folder(folder, name, config):
    (version := Path(folder, name, "1")).mkdir(parents=True)
    if config:
        (version.parent / "config.pbtxt").write_text(config)
    return version
