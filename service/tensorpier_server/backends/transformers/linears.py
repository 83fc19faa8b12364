"""Linear layers on the CPU with their weights in oneDNN's layout, which the BLAS would otherwise make at each call."""

from typing import Any

import torch
from transformers.activations import GELUActivation

# A linear layer and the activation that follows it, by their names in the module that holds both.
_FOLLOWED_BY = {"dense": "intermediate_act_fn", "lin1": "activation"}
_USUAL_ROWS = 256


class PrepackedLinears:
    """Changes a model's linear layers in place, and can change them back."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._layers: list[torch.nn.Linear] = []
        self._fused: list[tuple[torch.nn.Module, str, Any]] = []

    def apply(self) -> None:
        for parent in list(self._model.modules()):
            for name, layer in list(parent.named_children()):
                if type(layer) is torch.nn.Linear and _can_prepack(layer.weight):
                    self._prepack(layer, self._fuse(parent, _FOLLOWED_BY.get(name, "")))

    def undo(self) -> None:
        for layer in self._layers:
            del layer.forward
            layer.weight = torch.nn.Parameter(layer.weight.to_dense(), requires_grad=False)
        for parent, name, activation in self._fused:
            setattr(parent, name, activation)
        self._layers, self._fused = [], []

    def _fuse(self, parent: torch.nn.Module, name: str) -> bool:
        if type(activation := getattr(parent, name, None)) is not GELUActivation:
            return False
        self._fused.append((parent, name, activation))
        setattr(parent, name, torch.nn.Identity())
        return True

    def _prepack(self, layer: torch.nn.Linear, with_gelu: bool) -> None:
        linear, bias = torch.ops.mkldnn._linear_pointwise.default, layer.bias
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_ROWS)
        activation, algorithm = ("gelu", "none") if with_gelu else ("none", "")
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        layer.forward = lambda x: linear(x, weight, bias, activation, [], algorithm)  # type: ignore[method-assign,assignment]
        self._layers.append(layer)


def _can_prepack(weight: torch.Tensor) -> bool:
    if weight.device.type != "cpu" or weight.is_mkldnn or not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    is_bf16 = weight.dtype == torch.bfloat16
    return weight.dtype == torch.float32 or (is_bf16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
