"""The config that the server reports: the model as it is served, and the fields that are honoured."""

from collections.abc import MutableSequence
from typing import Any, NotRequired

from google.protobuf.message import Message
from typing_extensions import TypedDict

from tensorpier.protocol import inference_pb
from tensorpier.protocol.element_types import ElementType
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.spec.backends import ENSEMBLE
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.signature import TensorSpec


class ConfigTensor(TypedDict):
    """An input or output in a reported config."""

    name: str
    data_type: str
    dims: list[int]
    optional: NotRequired[bool]
    format: NotRequired[str]
    allow_ragged_batch: NotRequired[bool]
    reshape: NotRequired[dict[str, list[int]]]
    label_filename: NotRequired[str]


class ReportedConfig(TypedDict):
    """A model's config as Triton's clients read it.

    With `max_batch_size` above 0, `dims` leaves out the batch dimension.
    """

    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[ConfigTensor]
    output: list[ConfigTensor]
    parameters: dict[str, dict[str, str]]
    version_policy: NotRequired[dict[str, Any]]
    default_model_filename: NotRequired[str]
    dynamic_batching: NotRequired[dict[str, Any]]
    sequence_batching: NotRequired[dict[str, Any]]
    model_transaction_policy: NotRequired[dict[str, bool]]
    instance_group: NotRequired[list[dict[str, Any]]]
    model_warmup: NotRequired[list[dict[str, Any]]]
    ensemble_scheduling: NotRequired[dict[str, Any]]


def report(name: str, description: Description, config: ModelConfig, batches: bool, decoupled: bool) -> ReportedConfig:
    written, signature = config.message or inference_pb.ModelConfig(), description.signature
    ours = config.settings.as_parameters() | description.parameters
    own = {key: each.string_value for key, each in sorted(written.parameters.items()) if key.lower() not in ours}
    parameters = own | ours
    reported: ReportedConfig = {
        "name": name,
        "platform": description.backend.platform,
        "backend": description.backend.name,
        "max_batch_size": written.max_batch_size,
        "input": [
            _tensor(spec, written.max_batch_size * (spec.name not in description.overrides))
            for spec in signature.inputs.values()
        ],
        "output": [_tensor(spec, written.max_batch_size) for spec in signature.outputs.values()],
        "parameters": {key: {"string_value": value} for key, value in parameters.items()},
    }
    inputs, outputs = (
        {tensor["name"]: tensor for tensor in tensors} for tensors in (reported["input"], reported["output"])
    )
    for spec in signature.inputs.values():
        if spec.optional:
            inputs[spec.name]["optional"] = True
    for tensors, listing in ((inputs, config.listing.inputs), (outputs, config.listing.outputs)):
        for listed in listing:
            if listed.reshape is not None and listed.name in tensors:
                dims = tensors[listed.name]["dims"]  # without a max_batch_size, these may have gained the batch's
                rows = dims[: len(dims) - len(listed.dims or ())]
                tensors[listed.name]["reshape"] = {"shape": [*rows, *listed.reshape]}
    for given in written.input:
        if given.format and given.name in inputs:
            inputs[given.name]["format"] = plain_message(given)["format"]
        if given.allow_ragged_batch and given.name in inputs and description.backend.own_processes:
            inputs[given.name]["allow_ragged_batch"] = True
    for output in written.output:
        if output.label_filename and output.name in outputs:
            outputs[output.name]["label_filename"] = output.label_filename
    if written.version_policy.ListFields():
        reported["version_policy"] = plain_message(written.version_policy)
    if written.default_model_filename:
        reported["default_model_filename"] = written.default_model_filename
    if decoupled:
        reported["model_transaction_policy"] = {"decoupled": True}
    if description.backend.own_processes and written.instance_group:
        reported["instance_group"] = [plain_message(group) for group in written.instance_group]
    if config.sequences is not None:
        idle = {"max_sequence_idle_microseconds": config.sequences.idle_microseconds}
        strategy: dict[str, Any] = {"direct": {}} if config.sequences.positional else {}
        reported["sequence_batching"] = plain_message(written.sequence_batching) | idle | strategy
    elif config.queue_limit is not None:
        reported["dynamic_batching"] = plain_message(written.dynamic_batching)
    elif batches and written.max_batch_size:
        reported["dynamic_batching"] = {}
    if description.backend == ENSEMBLE:
        reported["ensemble_scheduling"] = plain_message(written.ensemble_scheduling)
    if config.samples:
        reported["model_warmup"] = [plain_message(sample) for sample in written.model_warmup]
    return reported


def _tensor(spec: TensorSpec, max_batch_size: int) -> ConfigTensor:
    name = "STRING" if spec.element is ElementType.BYTES else spec.element.name
    data_type = f"TYPE_{name}" if spec.element.in_open_protocol else "TYPE_INVALID"
    return {"name": spec.name, "data_type": data_type, "dims": spec.dims()[1 if max_batch_size else 0 :]}


def plain_message(message: Any) -> dict[str, Any]:
    """A message as a dict. protobuf's own printer quotes 64-bit numbers, which Triton's clients read as numbers."""
    fields = [field for field in message.DESCRIPTOR.fields if not field.has_presence or message.HasField(field.name)]
    return {field.name: _plain_field(field, getattr(message, field.name)) for field in fields}


def _plain_field(field: Any, value: Any) -> Any:
    def plain(item: Any) -> Any:
        if field.enum_type is not None and item in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[item].name
        return plain_message(item) if isinstance(item, Message) else item

    if field.message_type is not None and field.message_type.GetOptions().map_entry:
        return {key: plain(item) for key, item in sorted(value.items())}
    return [plain(item) for item in value] if isinstance(value, MutableSequence) else plain(value)
