"""What a decoder's config and layers say about whether its sequences can share a step, and how long they can be."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.backends.transformers.decoding.attention import Layer

_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
_HARMLESS_EXTRAS = {"position_ids", "cache_position"}
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2048


def refusal(config: Any, reason: str) -> OdlaError:
    return Cause.NOT_OFFERED.error(f"generation is not offered for this {config.model_type} model: {reason}")


def check_config(config: Any) -> None:
    """A layer with state outside attention would read a packed step as one sequence, and so mix tenants' tokens."""
    if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _PACKABLE_LAYERS:
        raise refusal(config, f"its layers of type {', '.join(sorted(others))} cannot keep sequences apart in a batch")


def reference_of(config: Any) -> str | None:
    """The attention to check ours against, or None for transformers' choice.

    Its eager form rounds scores to 16 bits, which some models cannot bear, but only that form applies a soft cap.
    """
    stated = config.get_text_config().to_dict()
    return "eager" if any(value for name, value in stated.items() if re.match(r"att.*_logit.*cap", name)) else None


def check_layers(model: Any, layers: Sequence[Layer]) -> None:
    if getattr(model, "_is_stateful", False):
        raise refusal(model.config, "it keeps state outside attention, and so cannot keep sequences apart in a batch")
    if not layers:
        raise refusal(model.config, "its attention does not go through transformers' AttentionInterface")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise refusal(model.config, "it takes no position_ids, and so cannot keep sequences apart in a batch")
    if len({id(layer.module) for layer in layers}) < len(layers):
        raise refusal(model.config, "one of its layers attends more than once")
    if extras := {name for layer in layers for name in layer.extras} - _HARMLESS_EXTRAS:
        raise refusal(model.config, f"its attention needs {', '.join(sorted(extras))}")


def context_of(config: Any, layers: Sequence[Layer]) -> int:
    """The most tokens for which a packed sequence gets the answer that it would get alone."""
    config = config.get_text_config()
    limits = [next(filter(None, (getattr(config, name, None) for name in _CONTEXT_NAMES)), _UNSTATED_CONTEXT)]
    # Past a threshold, these take their frequencies from the batch's longest position. Dynamic scaling's threshold is
    # the context above.
    rotary = getattr(config, "rope_parameters", None) or {}
    for each in (rotary, *rotary.values()):
        if isinstance(each, dict) and (each.get("rope_type") == "longrope" or "long_mscale" in each):
            limits.append(each.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    # Some models tell only their mask of a window. Up to its size, that makes no difference.
    types = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    if window and (types is None or "sliding_attention" in types) and not any(layer.scoring.window for layer in layers):
        limits.append(window)
    return int(min(limits))
