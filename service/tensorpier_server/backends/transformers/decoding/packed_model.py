"""Runs a transformers decoder on a packed step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorpier_server.backends.transformers.decoding import attention
from tensorpier_server.backends.transformers.decoding.attention import Layer, Plan
from tensorpier_server.backends.transformers.decoding.plain_plan import PlainPlan
from tensorpier_server.backends.transformers.decoding.step import Step, upload
from tensorpier_server.spec.text import PAGE_TOKENS


class PackedModel:
    """A model whose attention reads and writes a pool of pages."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self.new_plan: Callable[[Step, torch.device], Plan] = PlainPlan
        model.set_attn_implementation(attention.IMPLEMENTATION)
        positions = torch.arange(2, device=device)[None]
        with attention.survey() as layers, torch.inference_mode():
            model(input_ids=positions, position_ids=positions, use_cache=False)
        self.layers: list[Layer] = layers
        self.page_bytes = PAGE_TOKENS * sum(layer.token_bytes for layer in layers)

    def allocate(self, pages: int, fill: float | None = None) -> None:
        for layer in self.layers:
            attention.give_pool(layer, pages * PAGE_TOKENS, self.device, fill)

    def logits(self, step: Step) -> Tensor:
        """A row for each piece that samples."""
        kept = 0 if len(step.kept) == len(step.tokens) else upload(step.kept, self.device)
        return self.follow(self.new_plan(step, self.device), kept)

    def follow(self, plan: Plan, kept: Tensor | int = 0) -> Tensor:
        """To transformers, a `kept` of 0 means every token."""
        with attention.following(plan):
            inputs = {"input_ids": plan.tokens[None], "position_ids": plan.positions[None]}
            logits: Tensor = self.model(**inputs, use_cache=False, logits_to_keep=kept).logits[0]
        return logits
