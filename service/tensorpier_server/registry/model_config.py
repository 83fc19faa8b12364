"""What a model's config, in Triton's terms, asks for."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.registry import foreign
from tensorpier_server.registry.config_syntax import FILE_NAME, Parsed, parse_file
from tensorpier_server.registry.labels import inside, read_labels
from tensorpier_server.registry.warmup_config import read_samples
from tensorpier_server.spec.backends import BY_NAME, ENSEMBLE, Backend
from tensorpier_server.spec.config_tensors import Listing, read_listed
from tensorpier_server.spec.jobs import QueueLimit
from tensorpier_server.spec.load_specs import DEFAULT_BATCH_SIZE, ModelOptions, Sample

_SWITCH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_PARAMETERS = ("pad_inputs", "trim_outputs", "cuda_graphs")

log = logging.getLogger(__name__)


class ModelConfig(NamedTuple):
    """What the operator says of a model."""

    max_rows: int | None = None  # 0 forbids merging
    dynamic_batching: bool = False
    file_name: str = ""
    only_versions: tuple[int, ...] = ()
    latest_versions: int = 0  # 0 for all
    pad_inputs: str = ""
    trim_outputs: str | None = None
    backend: Backend | None = None
    cuda_graphs: bool = True
    message: inference_pb.ModelConfig | None = None  # the whole config, if there is one
    labels: Mapping[str, Sequence[str]] = {}  # by output
    listing: Listing = Listing()
    samples: Sequence[Sample] = ()
    queue_limit: QueueLimit | None = None
    parameters: Mapping[str, str] = {}  # those that are honoured
    ignored: Sequence[str] = ()

    @property
    def options(self) -> ModelOptions:
        return ModelOptions(
            cuda_graphs=self.cuda_graphs,
            max_batch_size=DEFAULT_BATCH_SIZE if self.max_rows is None else self.max_rows,
            rows_declared=bool(self.max_rows and self.dynamic_batching),
            pad_inputs=self.pad_inputs,
            trim_outputs=self.trim_outputs,
        )

    def serves(self, found: list[int]) -> list[int]:
        return sorted(set(self.only_versions or found))[-self.latest_versions :]

    def named_files(self, folder: Path) -> list[Path]:
        """Of labels and warm-up data."""
        outputs = () if self.message is None else self.message.output
        labels = [inside(folder, "label_filename", each.label_filename) for each in outputs if each.label_filename]
        return labels + [given.file for sample in self.samples for given in sample.inputs if given.file]

    def for_a_computation(self) -> "ModelConfig":
        """Without what only a model in a worker can honour."""
        idle = {"model_warmup": bool(self.samples), "dynamic_batching": self.dynamic_batching}
        listing, unused = (self.listing, Listing()) if self.backend == ENSEMBLE else (Listing(), self.listing)
        for role, tensors in (("input", unused.inputs), ("output", unused.outputs)):
            idle[f"{role}.reshape"] = any(listed.reshape is not None for listed in tensors)
            idle[f"{role}.dims"] = any(listed.dims for listed in tensors)
        ignored = list(dict.fromkeys([*self.ignored, *filter(idle.get, idle)]))
        return self._replace(listing=listing, samples=(), queue_limit=None, ignored=ignored)

    def log_ignored(self, name: str) -> None:
        fields = list(self.ignored)
        if self.message is not None and self.message.name not in ("", name):
            fields.append("name")
        if fields:
            log.warning("model %r: these fields of its config are ignored: %s", name, ", ".join(map(quoted, fields)))


def read_declared(folder: Path | None, clients: Parsed | None = None) -> ModelConfig:
    """From a client's config, or else from the folder's. A model that is a lone file has no folder. This blocks."""
    parsed = clients or (parse_file(folder / FILE_NAME) if folder else None)
    if parsed is None:
        return ModelConfig()
    config, _, origin = parsed
    backend = _backend(config, origin)
    _refuse_what_is_not_offered(config, origin)
    if config.max_batch_size < 0:
        raise Cause.BAD_REQUEST.error(f"{origin} has a negative max_batch_size")
    if clients and config.default_model_filename:
        inside(Path(), "default_model_filename", config.default_model_filename)
    policy = config.version_policy
    if policy.HasField("specific") and not policy.specific.versions:
        raise Cause.BAD_REQUEST.error(f"the version_policy of {origin} is specific, but names no versions")
    parameters = {
        key.lower(): each.string_value for key, each in config.parameters.items() if key.lower() in _PARAMETERS
    }
    cuda_graphs = _SWITCH.get(parameters.get("cuda_graphs", "true").lower())
    if cuda_graphs is None:
        raise Cause.BAD_REQUEST.error(f"the parameter cuda_graphs of {origin} must be true or false")
    max_rows = config.max_batch_size if config.HasField("max_batch_size") else None
    declared = ModelConfig(
        max_rows=max_rows,
        dynamic_batching=config.HasField("dynamic_batching"),
        file_name=config.default_model_filename,
        only_versions=tuple(policy.specific.versions),
        latest_versions=max(policy.latest.num_versions, 1) if policy.HasField("latest") else 0,
        pad_inputs=parameters.get("pad_inputs", ""),
        trim_outputs=parameters.get("trim_outputs"),
        backend=backend,
        cuda_graphs=cuda_graphs,
        message=config,
        labels=read_labels(folder, config),
        listing=Listing(read_listed("input", config.input), read_listed("output", config.output), max_rows),
        samples=read_samples(folder, config),
        queue_limit=_queue_limit(config.dynamic_batching.default_queue_policy),
        parameters=parameters,
    )
    return declared._replace(ignored=list(dict.fromkeys([*parsed.unknown, *_without_effect(config, declared)])))


def _backend(config: inference_pb.ModelConfig, origin: str) -> Backend | None:
    backends = {ENSEMBLE} if config.HasField("ensemble_scheduling") else set()
    for field, named in (("platform", config.platform), ("backend", config.backend)):
        if named and named.lower() not in BY_NAME:
            raise foreign.not_served(f"{origin} asks for the {field} {quoted(named)}")
        if named:
            backends.add(BY_NAME[named.lower()])
    if len(backends) > 1:
        fields = (
            "platform, the backend and the ensemble_scheduling" if ENSEMBLE in backends else "platform and the backend"
        )
        raise Cause.BAD_REQUEST.error(f"the {fields} of {origin} disagree")
    return next(iter(backends), None)


def _refuse_what_is_not_offered(config: inference_pb.ModelConfig, origin: str) -> None:
    """Served as if they had not asked, these models would give wrong answers."""
    if config.HasField("sequence_batching"):
        raise Cause.NOT_OFFERED.error(f"{origin} has sequence_batching, but sequences are not offered")
    if config.model_transaction_policy.decoupled:
        raise Cause.NOT_OFFERED.error(
            f"the model_transaction_policy of {origin} is decoupled, which is not offered: each request gets one reply"
        )


def _queue_limit(policy: inference_pb.ModelQueuePolicy) -> QueueLimit | None:
    if not policy.default_timeout_microseconds or policy.timeout_action != policy.REJECT:
        return None
    return QueueLimit(policy.default_timeout_microseconds / 1e6, policy.allow_timeout_override)


def _without_effect(config: inference_pb.ModelConfig, declared: ModelConfig) -> Iterator[str]:
    """Fields that we know, and that do nothing in this config."""
    yield from (f"parameters.{key}" for key in sorted(config.parameters) if key.lower() not in _PARAMETERS)
    policy = config.dynamic_batching.default_queue_policy
    if declared.queue_limit is None:
        yield from (f"dynamic_batching.default_queue_policy.{field.name}" for field, _ in policy.ListFields())
        if declared.dynamic_batching and not declared.max_rows:
            yield "dynamic_batching"
    listing = declared.listing
    for role, written, read in (("input", config.input, listing.inputs), ("output", config.output, listing.outputs)):
        for tensor, listed in zip(written, read, strict=True):
            if tensor.HasField("reshape") and listed.reshape is None:
                yield f"{role}.reshape"
