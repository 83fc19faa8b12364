"""Loads a detector whose ResNet was saved from timm, as DETR's was, on transformers' own ResNet.

timm needs torchvision, which fails to import beside any build of torch but the one that it was made for.
"""

from typing import Any

import transformers

_DEPTHS = {"resnet18": [2, 2, 2, 2], "resnet34": [3, 4, 6, 3], "resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


def without_timm(config: Any) -> dict[str, Any]:
    """Arguments for `from_pretrained`. There are none for another backbone, which then needs timm."""
    saved = getattr(config, "backbone_config", None)
    if saved is None or saved.model_type != "timm_backbone" or saved.backbone not in _DEPTHS:
        return {}
    if saved.output_stride not in (None, 32):  # dilated
        return {}
    is_basic = saved.backbone in ("resnet18", "resnet34")
    resnet: Any = transformers.ResNetConfig
    config.backbone_config = resnet(
        num_channels=saved.num_channels,
        depths=_DEPTHS[saved.backbone],
        layer_type="basic" if is_basic else "bottleneck",
        hidden_sizes=[width if is_basic else 4 * width for width in (64, 128, 256, 512)],
        out_indices=saved.out_indices,
    )
    names = {
        r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
        r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    }
    parts = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for number in range(3):
        parts[f"conv{number + 1}"] = f"layer.{number}.convolution"
        parts[f"bn{number + 1}"] = f"layer.{number}.normalization"
    for stage in range(4):
        for old, new in parts.items():
            names[rf"\.model\.layer{stage + 1}\.(\d+)\.{old}\."] = rf".model.encoder.stages.{stage}.layers.\1.{new}."
    return {"config": config, "key_mapping": names}
