"""The files of Triton's other backends, which are refused by name."""

from pathlib import Path

from tensorpier.protocol.errors import Cause, OdlaError

_TENSORRT = "a TensorRT engine (tensorrt_plan)"
_BY_SUFFIX = {
    **dict.fromkeys([".plan", ".engine", ".trt"], _TENSORRT),
    ".savedmodel": "a TensorFlow model (tensorflow_savedmodel)",
    ".graphdef": "a TensorFlow model (tensorflow_graphdef)",
    ".xml": "an OpenVINO model (the openvino backend)",
    ".dali": "a DALI pipeline (the dali backend)",
}
_BY_NAME = {
    **{f"model{suffix}": kind for suffix, kind in _BY_SUFFIX.items()},
    **dict.fromkeys(
        ["xgboost.json", "xgboost.model", "xgboost.ubj", "model.txt", "checkpoint.tl"], "a forest (the fil backend)"
    ),
    "model.json": "a vLLM model (the vllm backend)",
}


def not_served(what: str) -> OdlaError:
    return Cause.NOT_OFFERED.error(
        f"{what}, which is not served; export the model to ONNX, TorchScript or torch.export's .pt2"
    )


def refuse_file(path: Path) -> None:
    if kind := _BY_SUFFIX.get(path.suffix.lower()):
        raise not_served(f"{path.name} is {kind}")


def refuse_contents(folder: Path) -> None:
    """Raises if a folder that lacks a model file of ours holds another backend's instead."""
    for path in sorted(folder.glob("*")):
        if path.name in _BY_NAME:
            raise not_served(f"{path.name} is {_BY_NAME[path.name]}")
