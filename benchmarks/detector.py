"""The detection example on DETR: one computation beside the same steps called one by one."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import page, servers

_EXAMPLES = Path(__file__).parents[1] / "examples"


def _example(name, *arguments):
    command = [sys.executable, _EXAMPLES / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run(rounds, seconds):
    with tempfile.TemporaryDirectory() as folder:
        _example("export_detr.py", Path(folder, "detr.onnx"))
        with servers.tensorpier("--models", folder) as server:
            flags = f"--url=grpc://{server.addresses['grpc']}", f"--repeats={rounds}", f"--output={folder}/found.jpg"
            printed = _example("detect_objects.py", page.DOCS / "detection.jpg", *flags)
    _, _, comparison = printed.partition("\n\n")
    print(f"\n```\n{comparison}```")
