"""The attention function that transformers' model code calls, which hands each layer's work to the step's plan."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "tensorpier_paged"


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    window: int  # the latest positions that a token sees, its own included; 0 for all
    softcap: float  # 0 for none
    sinks: Tensor | None  # for each head, a logit that takes weight and has no value


class Plan(Protocol):
    """What one step's layers share. `tokens`, `positions` and `slots` have an element for each token."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """From [tokens, heads, width] and a layer's pool of [slots, key heads, width], to [tokens, heads, width]."""


class Layer(NamedTuple):
    """One call of attention, as a survey saw it."""

    module: Any
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    scoring: Scoring
    extras: frozenset[str]  # the names of the tensors that it was also given

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for layers that share the kernel's code."""
        sizes = self.heads, self.key_heads, self.key_width, self.value_width
        return *sizes, self.dtype, bool(self.scoring.window), bool(self.scoring.softcap), self.scoring.sinks is None

    @property
    def token_bytes(self) -> int:
        return self.key_heads * (self.key_width + self.value_width) * self.dtype.itemsize


# Not an argument of the model: some do not pass theirs on, and compiled layers would be specialised to it.
_plan: ContextVar[Plan] = ContextVar("plan")
_survey: ContextVar[list[Layer]] = ContextVar("survey")


@contextlib.contextmanager
def following(plan: Plan) -> Iterator[None]:
    token = _plan.set(plan)
    try:
        yield
    finally:
        _plan.reset(token)


@contextlib.contextmanager
def survey() -> Iterator[list[Layer]]:
    """Lists the calls of attention in a model that has no pool yet."""
    layers: list[Layer] = []
    token = _survey.set(layers)
    try:
        yield layers
    finally:
        _survey.reset(token)


def give_pool(layer: Layer, slots: int, device: torch.device, fill: float | None = None) -> None:
    """Uninitialised unless `fill` is given, so that a CPU touches only the pages that are used."""
    for name, width in (("pooled_keys", layer.key_width), ("pooled_values", layer.value_width)):
        pool = torch.empty(slots, layer.key_heads, width, dtype=layer.dtype, device=device)
        setattr(layer.module, name, pool if fill is None else pool.fill_(fill))


def _paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    plan = _plan.get()
    keys.index_copy_(0, plan.slots, key)
    values.index_copy_(0, plan.slots, value)
    return plan.attend(query, keys, values, Scoring(scale, window, softcap, sinks)).contiguous()


# The compiler does not look inside an op. Eager layers call the function, and save the dispatcher's time.
_paged_op = torch.library.custom_op("tensorpier::paged_attention", _paged, mutates_args=["keys", "values"])
_paged_op.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    scoring = query.shape[2] ** -0.5 if scaling is None else scaling, sliding_window or 0, softcap or 0.0, s_aux
    if not hasattr(module, "pooled_keys"):
        given = {"attention_mask": attention_mask, **others}
        extras = frozenset(name for name, each in given.items() if isinstance(each, Tensor))
        sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
        _survey.get().append(Layer(module, *sizes, value.dtype, Scoring(*scoring), extras))
        return value.new_zeros(1, *query.shape[:2], value.shape[2]), None
    if key.dtype != value.dtype:  # some rotary embeddings leave FP32
        query, key = query.to(value.dtype), key.to(value.dtype)
    paged: Any = _paged_op if torch.compiler.is_compiling() else _paged
    return paged(query, key, value, module.pooled_keys, module.pooled_values, *scoring)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
