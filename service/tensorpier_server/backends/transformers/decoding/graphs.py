"""CUDA graphs of a decoder's steps that only decode, by bucket of rows.

They are captured and checked during the load, while no sequence has a page that the check could overwrite.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tensorpier_server.backends.cuda_graphs import MOST_FAILURES, Recorder, Recording
from tensorpier_server.backends.device_runs import DeviceRun
from tensorpier_server.backends.torch.failures import first_line
from tensorpier_server.backends.transformers.decoding import tiled_plan
from tensorpier_server.backends.transformers.decoding.packed_model import PackedModel
from tensorpier_server.backends.transformers.decoding.probe import Probe
from tensorpier_server.backends.transformers.decoding.step import Step, staged, upload
from tensorpier_server.devices.capture_mode import capture_lock
from tensorpier_server.spec.text import Piece

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256)

log = logging.getLogger(__name__)


class DecodeGraphs:
    """Replays a step's graph where it has one, and runs the model otherwise. All graphs read one layout."""

    def __init__(
        self, packed: PackedModel, pages: int, table_pages: int, new_recorder: Callable[[DeviceRun], Recorder]
    ) -> None:
        """The page after the first `pages` is the spare one."""
        self._packed, self._pages = packed, pages
        size = tiled_plan.decodes_size(BUCKETS[-1], table_pages)
        self._layout = torch.zeros(size, dtype=torch.int64, device=packed.device)
        self._recorder = new_recorder(partial(_decode, packed))
        self._recordings: dict[int, Recording] = {}
        self.buckets: list[int] = []
        self.size = self._layout.nbytes

    def capture(self, probe: Probe, label: str) -> None:
        """On the background thread. The largest comes first, so that the others reuse its memory."""
        failures = 0
        for rows in reversed(BUCKETS):
            try:
                self._record(rows)
                probe.check_decodes(self.logits, rows, self._pages)
            except Exception as failure:
                self._recordings.pop(rows, None)
                self.buckets = sorted(self._recordings)
                log.warning("%s has no CUDA graph for %d sequences: %s", label, rows, first_line(failure))
                failures += not isinstance(failure, torch.OutOfMemoryError)
                if failures == MOST_FAILURES:
                    return

    def logits(self, step: Step) -> Tensor:
        """Valid until the next step."""
        count = len(step.tokens)
        at = bisect_left(self.buckets, count)
        if not step.only_decodes or at == len(self.buckets) or not self._write(step, self.buckets[at]):
            return self._packed.logits(step)
        recording = self._recordings[self.buckets[at]]
        recording.replay()
        logits = recording.outputs["logits"]
        return logits[:count] if len(step.kept) == count else logits[upload(step.kept, logits.device)]

    def _record(self, rows: int) -> None:
        self._write(Step([Piece(0, 0, [0], np.int32(self._pages).tobytes())]), rows)
        # A recorder passes only tensors on, so the bucket is a tensor's length.
        inputs = {"layout": self._layout, "rows": torch.empty(rows, 0)}
        with capture_lock:
            self._recordings[rows] = self._recorder.record(inputs)
        self.buckets = sorted(self._recordings)
        self.size += self._recordings[rows].size

    def _write(self, step: Step, rows: int) -> bool:
        layout, _ = tiled_plan.lay_out(step, 1, rows - len(step.tokens), self._pages)
        if fits := len(layout) <= len(self._layout):
            self._layout[: len(layout)].copy_(staged(layout, self._layout.device), non_blocking=True)
        return fits


def _decode(packed: PackedModel, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    rows = len(inputs["rows"])
    return {"logits": packed.follow(tiled_plan.TiledPlan(inputs["layout"], rows, rows, 1))}
