"""Reads a model's Triton config into a `ModelConfig`, refusing what the server does not offer."""

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.registry import client_configs, foreign
from tensorpier_server.registry.config_syntax import FILE_NAME, Parsed, parse_file
from tensorpier_server.registry.labels import inside, read_labels
from tensorpier_server.registry.sequence_config import SequenceConfig, read_sequence_config
from tensorpier_server.registry.warmup_config import read_samples
from tensorpier_server.spec.backends import BY_NAME, ENSEMBLE, TRANSFORMERS, Backend
from tensorpier_server.spec.config_tensors import Listed, Listing, read_listed
from tensorpier_server.spec.jobs import QueueLimit
from tensorpier_server.spec.load_specs import DEFAULT_BATCH_SIZE, ModelOptions, Sample
from tensorpier_server.spec.model_settings import OF_CHECKPOINTS, ModelSettings

_INFERENCE_MODE = "INFERENCE_MODE"

log = logging.getLogger(__name__)


class ModelConfig(NamedTuple):
    """A model's Triton config, checked and parsed, with its settings. The defaults stand for a model without one."""

    max_batch_size: int | None = None  # the config's own field, which bounds a request too; 0 forbids batching
    dynamic_batching: bool = False
    file_name: str = ""
    only_versions: tuple[int, ...] = ()
    latest_versions: int = 0  # 0 for all
    backend: Backend | None = None
    message: inference_pb.ModelConfig | None = None  # the whole config, if there is one
    labels: Mapping[str, Sequence[str]] = {}  # by output
    listing: Listing = Listing()
    samples: Sequence[Sample] = ()
    queue_limit: QueueLimit | None = None
    sequences: SequenceConfig | None = None  # its control inputs and states are in `listing` too
    op_libraries: tuple[str, ...] = ()
    inference_mode: bool = True  # for TorchScript
    settings: ModelSettings = ModelSettings()  # its `parameters`, overridden by its `[model.NAME]` table
    ignored: Sequence[str] = ()  # fields that have no effect, for the log

    @property
    def options(self) -> ModelOptions:
        own_size = DEFAULT_BATCH_SIZE if self.max_batch_size is None else self.max_batch_size
        rows_declared = bool(self.max_batch_size and (self.dynamic_batching or self.sequences))
        options = ModelOptions(
            max_batch_size=own_size,
            rows_declared=rows_declared,
            op_libraries=self.op_libraries,
            inference_mode=self.inference_mode,
        )
        return options._replace(**self.settings.given())

    @property
    def decoupled(self) -> bool:
        return self.message is not None and self.message.model_transaction_policy.decoupled

    def with_parameters_read(self, is_python: bool, override: Parsed | None) -> "ModelConfig":
        """With the settings among its `parameters`. Which keys those are depends on the model's files."""
        written = {} if self.message is None else self.message.parameters
        parameters = {key: each.string_value for key, each in written.items()}
        origin = FILE_NAME if override is None else override.origin
        return self._replace(settings=ModelSettings.from_parameters(parameters, origin, is_python=is_python))

    def with_settings(self, overriding: ModelSettings) -> "ModelConfig":
        return self._replace(settings=self.settings.overridden_by(overriding))

    def for_an_upload(self) -> "ModelConfig":
        """Without `compile` or batches above the default size, as backends prepare those outside the fair queue."""
        config = self._without_settings({"compile"})
        if config.options.max_batch_size <= DEFAULT_BATCH_SIZE:
            return config
        return config.with_settings(ModelSettings(max_batch_size=DEFAULT_BATCH_SIZE))

    def serves(self, found: list[int]) -> list[int]:
        """Of the versions that were found, those that the version policy selects."""
        return sorted(set(self.only_versions or found))[-self.latest_versions :]

    def named_files(self, folder: Path) -> list[Path]:
        """The files of labels, warm-up data and initial states that the config names."""
        outputs = () if self.message is None else self.message.output
        labels = [inside(folder, "label_filename", each.label_filename) for each in outputs if each.label_filename]
        states = [each.initial_file for each in self.sequences.states if each.initial_file] if self.sequences else []
        return labels + states + [given.file for sample in self.samples for given in sample.inputs if given.file]

    def for_a_computation(self) -> "ModelConfig":
        """Without the fields that only a backend can honour, which are listed as ignored instead."""
        idle = {"model_warmup": bool(self.samples), "dynamic_batching": self.dynamic_batching}
        if self.sequences is not None:
            raise Cause.BAD_REQUEST.error("sequence_batching belongs in the config of the step that holds the state")
        listing, unused = (self.listing, Listing()) if self.backend == ENSEMBLE else (Listing(), self.listing)
        for role, tensors in (("input", unused.inputs), ("output", unused.outputs)):
            idle[f"{role}.reshape"] = any(listed.reshape is not None for listed in tensors)
            idle[f"{role}.dims"] = any(listed.dims for listed in tensors)
        ignored = list(dict.fromkeys([*self.ignored, *filter(idle.get, idle)]))
        reduced = self._replace(listing=listing, samples=(), queue_limit=None, ignored=ignored)
        return reduced._without_settings(ModelSettings.model_fields)

    def for_a_checkpoint(self) -> "ModelConfig":
        """With the settings of a Hugging Face model, and without the fields on tensors, which its task sets."""
        if self.sequences is not None or self.decoupled:
            field = "a decoupled model_transaction_policy" if self.decoupled else "sequence_batching"
            raise Cause.NOT_OFFERED.error(
                f"its config has {field}, which {TRANSFORMERS.title} models do not take; they stream without it"
            )
        message = self.message or inference_pb.ModelConfig()
        parameters = {key: each.string_value for key, each in message.parameters.items()}
        settings = ModelSettings.from_parameters(parameters, "its config", of_checkpoint=True)
        idle = {"input": message.input, "output": message.output, "model_warmup": message.model_warmup}
        return self._replace(
            backend=TRANSFORMERS,
            listing=Listing(),
            samples=(),
            settings=settings.overridden_by(self.settings),
            ignored=list(dict.fromkeys([*self.ignored, *filter(idle.get, idle)])),
        )

    def _without_settings(self, keys: Container[str]) -> "ModelConfig":
        given = self.settings.given()
        return self._replace(
            settings=ModelSettings(**{key: value for key, value in given.items() if key not in keys}),
            ignored=[*self.ignored, *(f"parameters.{key}" for key in given if key in keys)],
        )

    def _only_for_python(self) -> list[str]:
        """The fields that it has, and that only a Python model honours. Clients may still read its `parameters`."""
        message = self.message or inference_pb.ModelConfig()
        ours = {*ModelSettings.model_fields, _INFERENCE_MODE.lower()}
        ours.difference_update(() if self.backend == TRANSFORMERS else OF_CHECKPOINTS)
        has = {
            "instance_group": message.instance_group,
            "input.allow_ragged_batch": any(each.allow_ragged_batch for each in message.input),
        }
        others = [f"parameters.{key}" for key in sorted(message.parameters) if key.lower() not in ours]
        return [*filter(has.get, has), *others]

    def log_ignored(self, name: str, is_python: bool = False) -> None:
        fields = [*self.ignored, *(() if is_python else self._only_for_python())]
        if self.backend != TRANSFORMERS:
            fields += [key for key in self.settings.given() if key in OF_CHECKPOINTS]
        if self.message is not None and self.message.name not in ("", name):
            fields.append("name")
        if fields:
            log.warning("model %r: these fields of its config are ignored: %s", name, ", ".join(map(quoted, fields)))


def read_model_config(folder: Path | None, override: Parsed | None = None) -> ModelConfig:
    """The config with its settings, for a model that is not in Python."""
    return read_config_fields(folder, override).with_parameters_read(False, override)


def read_config_fields(folder: Path | None, override: Parsed | None = None) -> ModelConfig:
    """Reads a client's config (`override`), or else the folder's, and leaves the settings to `with_parameters_read`.

    A model that is a lone file has no folder. This blocks.
    """
    parsed = override or (parse_file(folder / FILE_NAME) if folder else None)
    if parsed is None:
        return ModelConfig()
    message, _, origin = parsed
    backend = _backend(message, origin)
    if message.max_batch_size < 0:
        raise Cause.BAD_REQUEST.error(f"{origin} has a negative max_batch_size")
    if override and message.default_model_filename:
        inside(Path(), "default_model_filename", message.default_model_filename)
    policy = message.version_policy
    if policy.HasField("specific") and not policy.specific.versions:
        raise Cause.BAD_REQUEST.error(f"the version_policy of {origin} is specific, but names no versions")
    parameters = {key: each.string_value for key, each in message.parameters.items()}
    max_batch_size = message.max_batch_size if message.HasField("max_batch_size") else None
    sequences = read_sequence_config(folder, message)
    config = ModelConfig(
        max_batch_size=max_batch_size,
        dynamic_batching=message.HasField("dynamic_batching"),
        file_name=message.default_model_filename,
        only_versions=tuple(policy.specific.versions),
        latest_versions=max(policy.latest.num_versions, 1) if policy.HasField("latest") else 0,
        backend=backend,
        message=message,
        labels=read_labels(folder, message),
        listing=_listing(message, max_batch_size, sequences),
        sequences=sequences,
        op_libraries=client_configs.op_libraries(folder, parsed, from_client=override is not None),
        inference_mode=parameters.get(_INFERENCE_MODE, "").lower() not in ("false", "0", "off"),
        samples=read_samples(folder, message),
        queue_limit=_queue_limit(message.dynamic_batching.default_queue_policy),
    )
    return config._replace(ignored=list(dict.fromkeys([*parsed.unknown, *_without_effect(message, config)])))


def _backend(message: inference_pb.ModelConfig, origin: str) -> Backend | None:
    backends = {ENSEMBLE} if message.HasField("ensemble_scheduling") else set()
    for field, named in (("platform", message.platform), ("backend", message.backend)):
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


def _listing(
    message: inference_pb.ModelConfig, max_batch_size: int | None, sequences: SequenceConfig | None
) -> Listing:
    inputs, outputs = read_listed("input", message.input), read_listed("output", message.output)
    if sequences is not None:
        inputs = _with_unlisted(inputs, sequences.inputs)
        outputs = outputs and _with_unlisted(outputs, sequences.outputs)  # an empty list hides none of the model's
    return Listing(inputs, outputs, max_batch_size)


def _with_unlisted(listed: list[Listed], more: list[Listed]) -> list[Listed]:
    names = {each.name for each in listed}
    return listed + [each for each in more if each.name not in names]


def _queue_limit(policy: inference_pb.ModelQueuePolicy) -> QueueLimit | None:
    if not policy.default_timeout_microseconds or policy.timeout_action != policy.REJECT:
        return None
    return QueueLimit(policy.default_timeout_microseconds / 1e6, policy.allow_timeout_override)


def _without_effect(message: inference_pb.ModelConfig, config: ModelConfig) -> Iterator[str]:
    """Fields that we know, and that do nothing in this config."""
    policy = message.dynamic_batching.default_queue_policy
    if config.queue_limit is None:
        yield from (f"dynamic_batching.default_queue_policy.{field.name}" for field, _ in policy.ListFields())
        if config.dynamic_batching and not config.max_batch_size:
            yield "dynamic_batching"
    listing = config.listing
    for role, written, read in (("input", message.input, listing.inputs), ("output", message.output, listing.outputs)):
        for tensor, listed in zip(written, read, strict=False):
            if tensor.HasField("reshape") and listed.reshape is None:
                yield f"{role}.reshape"
