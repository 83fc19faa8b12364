"""Real architectures, exported as a user would, each with requests and the FP32 responses that they are due.

Files are kept under `build/exports` between runs. Only the processes that write them import torch.
"""

import hashlib
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import Sample

_CACHE = Path(__file__).parents[1] / "build/exports"
_ARCHITECTURES = Path(__file__).with_name("architectures.py")


class Export(NamedTuple):
    """One model file. Its inputs are `x`, and `mask` for text, and its output is `y`."""

    architecture: str  # resnet, bert or minilm
    suffix: str = ".pt2"
    half: bool = False  # FP16 weights, behind FP32 inputs and outputs
    weights: str = "random"  # or "pretrained", which downloads, or "tiny": random ones for a far smaller network
    tokens: int | None = None  # in each sample; by default from 8 to 256, with a mean of 63

    @property
    def is_text(self):
        return self.architecture != "resnet"

    @property
    def path(self):
        made_with = f"{version('torch')} {version('transformers')} {_ARCHITECTURES.read_text()}"
        name = f"{self.architecture}-{self.weights}{'-fp16' * self.half}-{self.tokens or 'any'}{self.suffix}"
        return _CACHE / hashlib.sha256(made_with.encode()).hexdigest()[:12] / name

    @property
    def _samples_path(self):
        return Path(f"{self.path}.samples")

    def samples(self) -> list[Sample]:
        return pickle.loads(self._samples_path.read_bytes())


def prepare(exports):
    """Writes those that are not cached yet, several at once where there are cores."""
    if missing := [export for export in dict.fromkeys(exports) if not export._samples_path.exists()]:
        processes = min(len(missing), max(len(os.sched_getaffinity(0)) // 2, 1))
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_write, missing))


def _write(export):
    from benchmarks import architectures

    export.path.parent.mkdir(parents=True, exist_ok=True)
    samples = architectures.write(export)
    # The samples appear last and at once, so an export that was interrupted is made again.
    partial = Path(f"{export.path}.partial")
    partial.write_bytes(pickle.dumps(samples))
    partial.replace(export._samples_path)
