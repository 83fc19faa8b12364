"""Triton's model config: what we read from a config.pbtxt, and what we report."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired

from google.protobuf import text_format
from typing_extensions import TypedDict

from tensorpier.protocol import inference_pb
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier_server.models.description import COMPUTATION, ENSEMBLE, ONNX_RUNTIME, PYTORCH, Description, Engine
from tensorpier_server.models.labels import read_labels
from tensorpier_server.models.signature import TensorSpec

_ENGINES = {
    **dict.fromkeys(ONNX_RUNTIME, ONNX_RUNTIME),
    **dict.fromkeys([*PYTORCH, "pytorch_libtorch", "pytorch_pt2", "torch_export", "torch"], PYTORCH),
    ENSEMBLE.platform: ENSEMBLE,
    COMPUTATION.platform: COMPUTATION,
}
_SWITCH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
# protobuf can skip an unknown `name: [...]`, but not the `name [...]` that Triton's configs are full of.
# Strings and comments are matched too, to step over them.
_LIST_WITHOUT_COLON = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|#.*|\b(\w++)(?=\s*+\[)""")


class Declared(NamedTuple):
    """What the operator says of a model."""

    max_rows: int | None = None  # 0 forbids merging
    dynamic_batching: bool = False
    file_name: str = ""
    only_versions: tuple[int, ...] = ()
    latest_versions: int = 0  # 0 for all
    pad_inputs: str = ""
    trim_outputs: str | None = None
    engine: Engine | None = None
    cuda_graphs: bool = True
    message: inference_pb.ModelConfig | None = None  # the whole config, if there is one
    labels: Mapping[str, Sequence[str]] = {}  # by output

    def serves(self, found: list[int]) -> list[int]:
        return sorted(self.only_versions or found)[-self.latest_versions :]


class ConfigTensor(TypedDict):
    name: str
    data_type: str
    dims: list[int]
    optional: NotRequired[bool]


class ModelConfig(TypedDict):
    """With `max_batch_size` above 0, `dims` leaves out the batch dimension."""

    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[ConfigTensor]
    output: list[ConfigTensor]
    parameters: dict[str, dict[str, str]]
    dynamic_batching: NotRequired[dict[str, int]]


def read_declared(path: Path) -> Declared:
    if not path.exists():
        return Declared()
    config = inference_pb.ModelConfig()
    try:
        text = _LIST_WITHOUT_COLON.sub(lambda found: found[0] + ":" * bool(found[1]), path.read_text("utf-8-sig"))
        text_format.Parse(text, config, allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError, OSError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"{path.name} cannot be read: {failure}") from None
    engines = set()
    for named in filter(None, (config.platform, config.backend)):
        if named.lower() not in _ENGINES:
            raise Cause.NOT_OFFERED.error(f"{path.name} asks for {named!r}, but only ONNX and .pt2 models are served")
        engines.add(_ENGINES[named.lower()])
    if len(engines) > 1:
        raise Cause.BAD_REQUEST.error(f"the platform and the backend of {path.name} disagree")
    if config.max_batch_size < 0:
        raise Cause.BAD_REQUEST.error(f"{path.name} has a negative max_batch_size")
    parameters = {name.lower(): parameter.string_value for name, parameter in config.parameters.items()}
    cuda_graphs = _SWITCH.get(parameters.get("cuda_graphs", "true").lower())
    if cuda_graphs is None:
        raise Cause.BAD_REQUEST.error(f"the parameter cuda_graphs of {path.name} must be true or false")
    return Declared(
        config.max_batch_size if config.HasField("max_batch_size") else None,
        config.HasField("dynamic_batching"),
        config.default_model_filename,
        tuple(config.version_policy.specific.versions),
        config.version_policy.latest.num_versions,
        parameters.get("pad_inputs", ""),
        parameters.get("trim_outputs"),
        next(iter(engines), None),
        cuda_graphs,
        config,
        read_labels(path.parent, config),
    )


def report(name: str, description: Description, max_rows: int, merges: bool) -> ModelConfig:
    signature = description.signature
    config: ModelConfig = {
        "name": name,
        "platform": description.engine.platform,
        "backend": description.engine.backend,
        "max_batch_size": max_rows,
        "input": [_config_tensor(spec, max_rows) for spec in signature.inputs.values()],
        "output": [_config_tensor(spec, max_rows) for spec in signature.outputs.values()],
        "parameters": {key: {"string_value": value} for key, value in description.parameters.items()},
    }
    for spec, tensor in zip(signature.inputs.values(), config["input"], strict=True):
        if spec.optional:
            tensor["optional"] = True
    if merges and max_rows:
        config["dynamic_batching"] = {}
    return config


def _config_tensor(spec: TensorSpec, max_rows: int) -> ConfigTensor:
    name = "STRING" if spec.element is ElementType.BYTES else spec.element.name
    data_type = f"TYPE_{name}" if spec.element.in_open_protocol else "TYPE_INVALID"
    return {"name": spec.name, "data_type": data_type, "dims": spec.dims()[1 if max_rows else 0 :]}
