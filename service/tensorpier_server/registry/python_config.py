"""A Python model's config: as Triton would hand it to the model, and as the model has completed it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause
from tensorpier_server.ipc.instance_messages import INPUT_DEFAULTS, OUTPUT_DEFAULTS
from tensorpier_server.registry.config_report import plain_message
from tensorpier_server.registry.config_syntax import Parsed, parse_json
from tensorpier_server.registry.model_config import ModelConfig, read_config_fields
from tensorpier_server.spec.device import Device

MAX_INSTANCES = 256
_Group = inference_pb.ModelInstanceGroup
_PINNED = {"input_pinned_memory": {"enable": True}, "output_pinned_memory": {"enable": True}}
_DEFAULTS: dict[str, Any] = {
    "runtime": "",
    "version_policy": {"latest": {"num_versions": 1}},
    "max_batch_size": 0,
    "batch_input": [],
    "batch_output": [],
    "optimization": {
        "priority": "PRIORITY_DEFAULT",
        **_PINNED,
        "gather_kernel_buffer_threshold": 0,
        "eager_batching": False,
    },
    "cc_model_filenames": {},
    "metric_tags": {},
}
_BATCHING_DEFAULTS: dict[str, Any] = {
    "max_queue_delay_microseconds": 0,
    "preserve_ordering": False,
    "priority_levels": 0,
    "default_priority_level": 0,
    "priority_queue_policy": {},
}
_GROUP_DEFAULTS: dict[str, Any] = {"secondary_devices": [], "profile": [], "passive": False, "host_policy": ""}
_COMPLETED = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")


class Placement(NamedTuple):
    """Where one instance runs, and what its `initialize` is told of that."""

    name: str
    kind: str  # CPU, GPU or MODEL
    device_id: int
    device_index: int | None  # of the device in whose queue it takes turns


def placements(name: str, config: ModelConfig, devices: Sequence[Device]) -> list[Placement]:
    """As in Triton, a group's count is for each of its GPUs. With no accelerator, KIND_GPU means the CPU's queue."""
    placed: list[Placement] = []
    for group in _groups(name, config, devices):
        indices: list[int | None] = [None] if group.kind == _Group.KIND_CPU else [0]
        if group.kind == _Group.KIND_GPU:
            named = [at for at, device in enumerate(devices) if _ordinal(device) in group.gpus]
            indices = [*(named or range(1 if group.gpus else len(devices)))]
        if not 0 < group.count * len(indices) <= MAX_INSTANCES - len(placed):
            raise Cause.BAD_REQUEST.error(f"its instance_group must ask for 1 to {MAX_INSTANCES} instances")
        for at in range(group.count):
            own_name = f"{group.name}_{at}"
            for index in indices:
                if index is None or not devices[index].is_accelerator:
                    placed.append(Placement(own_name, "CPU", 0, index))
                else:
                    kind = "GPU" if group.kind == _Group.KIND_GPU else "MODEL"
                    placed.append(Placement(own_name, kind, _ordinal(devices[index]), index))
    return placed


def as_triton_json(name: str, file: Path, config: ModelConfig, devices: Sequence[Device]) -> str:
    written = plain_message(config.message or inference_pb.ModelConfig())
    whole: dict[str, Any] = _DEFAULTS | written | {"name": name, "backend": "python"}
    whole["default_model_filename"] = config.file_name or file.name
    whole["instance_group"] = [_GROUP_DEFAULTS | plain_message(group) for group in _groups(name, config, devices)]
    whole["input"] = [INPUT_DEFAULTS | each for each in written["input"]]
    whole["output"] = [OUTPUT_DEFAULTS | each for each in written["output"]]
    if config.dynamic_batching:
        sizes = {"preferred_batch_size": [config.max_batch_size] if config.max_batch_size else []}
        whole["dynamic_batching"] = _BATCHING_DEFAULTS | sizes | written["dynamic_batching"]
    if config.sequences is not None:
        idle = config.sequences.idle_microseconds
        whole["sequence_batching"] |= {"max_sequence_idle_microseconds": idle, "iterative_sequence": False}
    return msgspec.json.encode(whole).decode()


def completed(config: ModelConfig, home: Path, additions: dict[str, Any]) -> ModelConfig:
    """The config with what `auto_complete_config` has added. `home` is the snapshot of the model's folder."""
    message = inference_pb.ModelConfig()
    message.CopyFrom(config.message or message)
    given = {key: additions[key] for key in _COMPLETED if key in additions}
    if not given["max_batch_size"] and config.max_batch_size is None:
        del given["max_batch_size"]
    for key in given:
        message.ClearField(key)
    message.MergeFrom(parse_json(msgspec.json.encode(given).decode()).message)
    read = read_config_fields(home, Parsed(message, (), "the config from auto_complete_config"))
    return read._replace(settings=config.settings, samples=config.samples, ignored=config.ignored)


def _groups(name: str, config: ModelConfig, devices: Sequence[Device]) -> list[inference_pb.ModelInstanceGroup]:
    """With Triton's defaults filled in."""
    has_accelerator = any(device.is_accelerator or device.on_torch for device in devices)
    written = () if config.message is None else config.message.instance_group
    return [
        _Group(
            name=group.name or (f"{name}_{at}" if written else name),
            count=group.count or 1,
            gpus=group.gpus,
            kind=group.kind or (_Group.KIND_GPU if has_accelerator else _Group.KIND_CPU),
        )
        for at, group in enumerate(written or [_Group()])
    ]


def _ordinal(device: Device) -> int:
    ordinal = (device.torch_device if device.is_accelerator and device.torch_device else device.name).partition(":")[2]
    return int(ordinal or 0)
