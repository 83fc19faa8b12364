"""Modules that pass for torch and its plug-ins, as far as discovery looks."""

import json
import os
import subprocess
import sys

from tests.support.server import BIN, FREE_PORTS, python_path_with

GIB = 2**30

_TORCH = """
import os, pathlib, types
from torch import version
from torch.version import __version__

with open(pathlib.Path(__file__).parents[1] / "imports", "a") as log:
    print(os.getpid(), file=log)

class Api:
    def __init__(self, cards):
        self.cards = cards
    def is_available(self):
        return bool(self.cards)
    def device_count(self):
        return len(self.cards)
    def set_device(self, index):
        self.current = index
    def get_device_properties(self, index):
        name, memory = self.cards[index]
        return types.SimpleNamespace(name=name, total_memory=memory)
"""
# As the real one does.
_AUTOLOAD = """
if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
    for plugin in pathlib.Path(__file__).parents[1].glob("torch_*.py"):
        __import__(plugin.stem)
"""
_SELECT = """
import json, sys
from tensorpier.protocol.errors import OdlaError
from tensorpier_server.devices.discovery import select_devices
from tensorpier_server.common.logs import configure_logging

def outcome(names):
    try:
        return [device._asdict() for device in select_devices(names.split(), None, None)]
    except OdlaError as refusal:
        return str(refusal)

configure_logging()
print(json.dumps([outcome(names) for names in sys.argv[1:]]))
assert not sys.modules.get("torch")
"""


class Machine:
    """A folder of stand-ins, which goes on the PYTHONPATH of real processes."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"PYTHONPATH": python_path_with(folder)}

    def torch(self, version="2.9.0+cu128", cuda=(), then=""):
        package = self.folder / "torch"
        package.mkdir()
        (package / "version.py").write_text(f"__version__ = {version!r}\nhip = None\n")
        (package / "__init__.py").write_text(f"{_TORCH}\ncuda = Api({list(cuda)})\n{then}\n{_AUTOLOAD}")
        return self

    def without_torch(self):
        return self.module("sitecustomize", "import sys; sys.modules['torch'] = None")

    def module(self, name, source):
        (self.folder / f"{name}.py").write_text(source)
        return self

    def plugin(self, name, torch_type, cards, then=""):
        return self.module(name, f"import torch\ntorch.{torch_type} = torch.Api({list(cards)})\n{then}")

    def importers_of_torch(self):
        log = self.folder / "imports"
        return [int(pid) for pid in log.read_text().split()] if log.exists() else []

    def run(self, *command, code=0):
        env = {**os.environ, **FREE_PORTS, **self.env}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def devices(self):
        """The devices by name, and the reason for each type that is absent."""
        listed = json.loads(self.run(BIN / "tensorpier-server", "devices", "--json").stdout)
        present = {device["name"]: device for device in listed["devices"]}
        return present, {absent["type"]: absent["reason"] for absent in listed["absent"]}

    def select(self, *settings):
        """For each setting, of names with spaces between, its devices or the refusal. Then the log."""
        done = self.run(sys.executable, "-c", _SELECT, *settings)
        return *json.loads(done.stdout), done.stderr

    def refusal_at_start(self, device):
        return self.run(BIN / "tensorpier-server", "--device", device, code=1).stderr
