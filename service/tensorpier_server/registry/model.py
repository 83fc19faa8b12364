"""What the engine knows of a model once it has been loaded: how to check a request, and how it may run."""

import dataclasses
import logging
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array
from tensorpier.protocol.text import Task
from tensorpier_server.registry import config_report
from tensorpier_server.registry.batchability import batchability
from tensorpier_server.registry.config_report import ReportedConfig
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.jobs import Job, Target
from tensorpier_server.spec.padding import padding_for
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec
from tensorpier_server.spec.tensors import Tensors, result_too_large, row_shapes_of, size_of

_element_count = operator.attrgetter("size")
# A model remembers the verdicts on this many inputs' shapes, so that those of usual requests are checked only once.
_SHAPES_KEPT = 1024

log = logging.getLogger(__name__)


def label_for(name: str) -> str:
    return f"model {name!r}"


class _Layout(NamedTuple):
    """What the checks found for inputs of certain names, types and shapes."""

    in_order: bool  # they come in the model's order
    size: int  # 0 with strings, whose bytes the shapes do not tell
    rows: int
    by_rows: bool
    row_shapes: Hashable
    length: int
    may_chunk: bool
    private: bool


class Model:
    """A loaded model in the engine's process. It checks each request, and turns it into a job for the scheduler."""

    instance_count = 1  # of processes that are its own
    task: Task | None = None  # of a Hugging Face model

    def __init__(
        self,
        name: str,
        version: str,
        description: Description,
        config: ModelConfig,
        counters: Counters,
        max_result_bytes: int,
        label: str = "",
    ) -> None:
        """Only a client's computation has a `label`. Those come and go too often to be logged."""
        options = config.options
        self.name = name
        self.version = version
        self.signature = description.signature
        self.backend = description.backend
        self.platform = description.backend.platform
        self.counters = counters
        self.labels: Mapping[str, Sequence[str]] = {**description.labels, **config.labels}
        self.decoupled = config.decoupled
        self.sequences = config.sequences
        self.is_plain = not (self.decoupled or self.sequences)  # a request is one job, with one response
        self.client_signature = _for_clients(self.signature, config)
        self._description = description
        self._shape_rules = description.shape_rules
        self._links = description.links
        self._config = config
        self._label = label or label_for(name)
        self.max_request_rows = config.max_batch_size or 0
        self._options = options
        self._max_result_bytes = max_result_bytes
        if self.decoupled and description.backend.package and not description.backend.own_processes:
            raise Cause.NOT_OFFERED.error(
                f"its model_transaction_policy is decoupled, but {description.backend.title} models send one response"
            )
        if self.max_request_rows:
            self._require_batch_axis()
        with_rows = Signature({spec.name: spec for spec in self._batched_inputs()}, self.signature.outputs)
        self.batchability = batched, reason, cure = batchability(description._replace(signature=with_rows), options)
        self.has_rows = batched or self.max_request_rows > 0
        max_batch_size = options.max_batch_size if batched else 0
        if self._shape_rules is not None:
            max_batch_size = min(max_batch_size, self._shape_rules.most_rows or max_batch_size)
        padding = padding_for(description, options)
        self.target = Target("", self._label, max_batch_size, counters, padding, name=name, is_model=True)
        self._untrimmable = self.signature.outputs.keys() - padding.outputs.keys() if padding else set()
        if batched and self._untrimmable:
            log.warning(
                "%s: requests for %s share a batch only at equal length, as it is not known how to cut off their "
                "padding; trim_outputs can say which outputs have the inputs' length",
                self._label,
                ", ".join(map(quoted, sorted(self._untrimmable))),
            )
        self.target.queue_limit, self.target.takes_client_tensors = config.queue_limit, True
        self._output_bytes = {name: _known_bytes(spec, batched) for name, spec in self.signature.outputs.items()}
        self._all_output_bytes = sum(map(sum, self._output_bytes.values()))
        self._all_outputs = tuple(self.signature.outputs)
        self._layouts: dict[Hashable, _Layout] = {}
        self._most_layouts = _SHAPES_KEPT // max(1, len(self.signature.inputs))
        optional = {spec.name for spec in self.signature.inputs.values() if spec.optional}
        for listed in config.listing.inputs:
            if listed.optional and listed.name not in optional:
                why_not = "needs it" if listed.name in self.signature.inputs else "has no such input"
                log.warning("%s: 'optional' is ignored for %s: the model %s", self._label, quoted(listed.name), why_not)
        if options.compile and not description.backend.compiles:
            log.warning(
                "%s: 'compile' is ignored, as %s models are not compiled", self._label, description.backend.title
            )
        facts = (f"{name} {value}" if value.isdigit() else value for name, value in description.parameters.items())
        runtime = ", ".join([self.platform, *facts])
        how = (
            f"are batched: {reason}"
            if batched
            else f"run alone: {reason}" + f"; {cure}" * bool(description.backend.package)
        )
        level = logging.DEBUG if label else logging.INFO
        log.log(level, "%s version %s is loaded (%s); requests %s", self._label, version, runtime, how)

    def job(self, given: Sequence[tuple[str, Array]], wanted: Sequence[str]) -> Job:
        """Checks a request against the signature and the limits, and decides whether it may be batched or chunked."""
        key = tuple([(name, array.dtype, array.shape) for name, array in given])
        layout = self._layouts.get(key) or self._check_inputs(given, key)
        in_order, size, rows, by_rows, row_shapes, length, may_chunk, private = layout
        inputs = dict(given)
        if not in_order:
            inputs = {name: inputs[name] for name in self.signature.inputs if name in inputs}
        outputs = self.signature.check_outputs(self._label, wanted) if wanted else self._all_outputs
        by_rows = by_rows and self.target.max_batch_size > 0
        if length and not self._untrimmable.isdisjoint(outputs):
            length = 0
        size = size or size_of(inputs)
        job = Job(self.target, inputs, outputs, size, None, rows, by_rows, row_shapes, length, may_chunk, private)
        if job.rows * self._all_output_bytes > self._max_result_bytes:
            self._check_result_size(job)
        return job

    @property
    def batches_only_equal_lengths(self) -> bool:
        """Whether `pad_inputs` would let more of its requests share a batch."""
        has_length = any(spec.shape and spec.shape[1:2] == (FREE,) for spec in self.signature.inputs.values())
        return self.batchability.batched and has_length and self.target.padding is None

    def reads_in_place(self, device: Device) -> bool:
        """Whether it uses a resident tensor in that device's memory. Otherwise it reads the server's copy."""
        return device.on_torch and not self.target.on_host

    def config(self) -> ReportedConfig:
        return config_report.report(
            self.name,
            self._description._replace(signature=self.client_signature),
            self._config,
            self.target.max_batch_size > 0,
            self.decoupled,
        )

    def classifies_by_rows(self, rank: int) -> bool:
        """Whether Triton would take the first axis of an output of this rank for a batch dimension."""
        if self.max_request_rows:
            return True
        if rank < 2 or self._config.listing.rules_out_rows(self.signature):
            return False
        specs = (*self._batched_inputs(), *self.signature.outputs.values())
        return self.has_rows or all(spec.shape and spec.shape[0] == FREE for spec in specs)

    def _check_inputs(self, given: Sequence[tuple[str, Array]], key: Hashable) -> _Layout:
        inputs = self.signature.check_inputs(self._label, given)
        # An input that replaces a weight has no rows, and must not reach those of other requests.
        batched = {name: array for name, array in inputs.items() if name not in self._description.overrides}
        rows = self._rows_of(batched) if self.has_rows else 0
        # An empty tensor can crash a backend, so such a request never shares a batch.
        by_rows = rows > 0 and self.target.max_batch_size > 0 and all(map(_element_count, inputs.values()))
        by_rows = by_rows and len(batched) == len(inputs)
        shapes = {name: array.shape for name, array in inputs.items()}
        if self._links is not None:
            shapes = dict(map(self._links.own_input, shapes, shapes.values()))
        traced, across = True, self._options.batch_across_tenants
        if (rules := self._shape_rules) is not None:
            rules.check(self._label, shapes)
            traced, by_rows = rules.were_traced(shapes), by_rows and rules.allow_chunks(shapes, rows)
        independent = across or (traced and self._description.rows is RowVerdict.INDEPENDENT)
        by_rows = by_rows and (independent or self._options.rows_declared)
        length = self._length_of(inputs) if by_rows and traced else 0
        size = 0 if any(array.dtype.hasobject for array in inputs.values()) else size_of(inputs)
        in_order = list(inputs) == [name for name, _ in given]
        if len(self._layouts) > self._most_layouts:
            self._layouts.clear()
        row_shapes, private = row_shapes_of(inputs, by_rows), not independent or across is False
        self._layouts[key] = _Layout(in_order, size, rows or 1, by_rows, row_shapes, length, independent, private)
        return self._layouts[key]

    def _length_of(self, inputs: Tensors) -> int:
        """The length that all of the padded inputs share, or 0."""
        padded = () if self.target.padding is None else self.target.padding.inputs
        lengths = {array.shape[1] if array.ndim > 1 else 0 for name, array in inputs.items() if name in padded}
        return lengths.pop() if len(lengths) == 1 else 0

    def _check_result_size(self, job: Job) -> None:
        size = sum(fixed + job.rows * each_row for fixed, each_row in map(self._output_bytes.__getitem__, job.outputs))
        if size > self._max_result_bytes:
            raise result_too_large(f"at least {size}", self._max_result_bytes)

    def _rows_of(self, inputs: Tensors) -> int:
        """The row count that all inputs share, or 0 if they differ, as they may where one is broadcast."""
        counts = {len(array) if array.ndim else 0 for array in inputs.values()}
        if self.max_request_rows and (most := max(counts, default=0)) > self.max_request_rows:
            raise Cause.BAD_SHAPE.error(
                f"{self._label} takes at most {self.max_request_rows} rows (max_batch_size), but {most} came"
            )
        return counts.pop() if len(counts) == 1 else 0

    def _batched_inputs(self) -> list[TensorSpec]:
        return [spec for name, spec in self.signature.inputs.items() if name not in self._description.overrides]

    def _require_batch_axis(self) -> None:
        for spec in self._batched_inputs():
            if (
                spec.shape is not None
                and spec.shape[:1] != (FREE,)
                and (*spec.shape[:1], self.max_request_rows) != (1, 1)
            ):
                raise Cause.BAD_SHAPE.error(
                    f"its config sets max_batch_size, but input {spec.name!r} has shape {list(spec.shape)}, "
                    "with no free first dimension"
                )


def _for_clients(signature: Signature, config: ModelConfig) -> Signature:
    """Without the tensors that the server supplies and takes for a sequence. A state that is a listed output stays."""
    if config.sequences is None or config.message is None:
        return signature
    supplied, states = ({each.name for each in side} for side in (config.sequences.inputs, config.sequences.outputs))
    if (missing := states - signature.outputs.keys()) and not signature.any_outputs:
        raise Cause.BAD_REQUEST.error(f"its sequence_batching names the output {quoted(min(missing))}, which it lacks")
    for state in config.sequences.states:
        state.initial()  # a data file of the wrong size fails the load
    hidden = states - {each.name for each in config.message.output}
    return dataclasses.replace(
        signature,
        inputs={name: spec for name, spec in signature.inputs.items() if name not in supplied},
        outputs={name: spec for name, spec in signature.outputs.items() if name not in hidden},
    )


def _known_bytes(spec: TensorSpec, by_rows: bool) -> tuple[int, int]:
    """An output's size by its declared shape: a fixed part, and a part for each row.

    Both are 0 if the shape does not tell.
    """
    if spec.shape is None or spec.optional or spec.sequence or FREE in spec.shape[1:]:
        return 0, 0
    size = abs(math.prod(spec.shape)) * spec.element.dtype.itemsize
    return (size, 0) if FREE not in spec.shape else (0, size * by_rows)
