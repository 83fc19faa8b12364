"""One loaded version of a model, as the server process sees it."""

import logging
from collections.abc import Callable, Sequence

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.models import model_config
from tensorpier_server.models.model_config import Declared, ModelConfig
from tensorpier_server.models.onnx_file import Description
from tensorpier_server.models.signature import FREE
from tensorpier_server.models.statistics import Counters
from tensorpier_server.targets import Job, Target, Tensors, size_of

_DEFAULT_MERGED_ROWS = 64

log = logging.getLogger(__name__)


class Model:
    def __init__(
        self, name: str, version: str, key: str, description: Description, declared: Declared, counters: Counters
    ) -> None:
        self.name = name
        self.version = version
        self.signature = description.signature
        self.counters = counters
        self._label = f"model {name!r}"
        self._max_rows = declared.max_rows or 0
        self._users = 0
        self._when_unused: Callable[[], None] | None = None
        if self._max_rows:
            self._require_batch_axis()
        merges, why = self._decide_merging(description, declared)
        self.has_rows = merges or self._max_rows > 0
        self.target = Target(key, self._label, (self._max_rows or _DEFAULT_MERGED_ROWS) if merges else 0, counters)
        log.info(
            "%s version %s is loaded; requests %s: %s", self._label, version, "merge" if merges else "run alone", why
        )

    def job(self, given: Sequence[tuple[str, Array]], wanted: Sequence[str]) -> Job:
        inputs = self.signature.check_inputs(self._label, given)
        job = Job(self.target, inputs, self.signature.check_outputs(self._label, wanted), size_of(inputs))
        if self.has_rows and (rows := self._rows_of(inputs)):
            job.rows = rows
            # ONNX Runtime is unreliable on empty tensors, and one request's bad luck must stay its own.
            job.mergeable = rows < self.target.merged_rows and all(array.size for array in inputs.values())
        return job

    def config(self) -> ModelConfig:
        return model_config.report(self.name, self.signature, self._max_rows, self.target.merged_rows > 0)

    def __enter__(self) -> None:
        """Hold the model in the worker for the length of a request."""
        self._users += 1

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if self._when_unused is not None and not self._users:
            self._when_unused()

    def retire(self, when_unused: Callable[[], None]) -> None:
        """Call `when_unused` as soon as the requests that were already accepted have finished."""
        self._when_unused = when_unused
        if not self._users:
            when_unused()

    def _rows_of(self, inputs: Tensors) -> int:
        """The row count that all inputs share, or 0 if they differ, as they may where one is broadcast."""
        counts = {len(array) if array.ndim else 0 for array in inputs.values()}
        if self._max_rows and (most := max(counts, default=0)) > self._max_rows:
            raise Cause.BAD_SHAPE.error(
                f"{self._label} takes at most {self._max_rows} rows (max_batch_size), but {most} came"
            )
        return counts.pop() if len(counts) == 1 else 0

    def _require_batch_axis(self) -> None:
        for spec in self.signature.inputs.values():
            if spec.shape is not None and spec.shape[:1] != (FREE,) and (*spec.shape[:1], self._max_rows) != (1, 1):
                raise Cause.BAD_SHAPE.error(
                    f"config.pbtxt sets max_batch_size, but input {spec.name!r} has shape {list(spec.shape)}, "
                    "with no free first dimension"
                )

    def _decide_merging(self, description: Description, declared: Declared) -> tuple[bool, str]:
        if declared.max_rows == 0:
            return False, "its config sets max_batch_size to 0"
        if description.rows_proved:
            return True, "its rows are proved independent"
        if description.rows_mixed or not (declared.max_rows and declared.dynamic_batching):
            return False, description.rows_reason
        if any(spec.sequence or spec.optional for spec in self.signature.outputs.values()):
            return False, "not all of its outputs are plain tensors"
        return True, "its config declares its rows independent"
