"""What a decoder's generation_config.json asks of its sampling."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tensorpier_server.spec.text import Sampling

# Settings that change `generate`'s text and are not applied here, each with the value that asks for nothing.
_LACKED: dict[str, object] = {
    **dict.fromkeys(["num_beams", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["penalty_alpha", "sequence_bias", "begin_suppress_tokens", "stop_strings", "dola_layers"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "token_healing", "force_words_ids"]),
}
_LACKED_IN_DRAWS: dict[str, object] = {"min_p": 0, "top_h": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_LACKED_TOKENS = "forced_bos_token_id", "forced_eos_token_id"  # for these, 0 is a token like any other
# What `generate` takes if the file has no top_k. Before release 5, transformers left this value out as it saved one.
_USUAL_TOP_K = 50
_Token = Annotated[int, Meta(ge=-(2**31), lt=2**31)]


class _Applied(msgspec.Struct):
    """transformers takes these from the file as they are, and fails only in `generate`."""

    temperature: Annotated[float, Meta(ge=0)] | None
    top_p: Annotated[float, Meta(ge=0)] | None
    top_k: _Token | None
    repetition_penalty: Annotated[float, Meta(ge=0)] | None
    eos_token_id: _Token | list[_Token | None] | None
    bad_words_ids: list[list[_Token]] | None
    suppress_tokens: list[_Token] | None


def check(generation: Any) -> None:
    msgspec.convert(generation, _Applied, from_attributes=True)


def defaults_of(generation: Any) -> Sampling:
    names = ("repetition_penalty", *(("temperature", "top_p", "top_k") if generation.do_sample else ()))
    stated = {name: value for name in names if (value := getattr(generation, name, None)) is not None}
    if generation.do_sample:
        stated["top_k"] = max(0, stated.get("top_k", _USUAL_TOP_K))  # some write -1 for all
    # `generate` never forbids the end token as a bad word.
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    words = [word[0] for word in generation.bad_words_ids or () if len(word) == 1 and word[0] not in ends]
    return Sampling(**stated, logit_bias=dict.fromkeys([*(generation.suppress_tokens or ()), *words], -math.inf))


def not_applied(generation: Any) -> list[str]:
    lacked = _LACKED | (_LACKED_IN_DRAWS if generation.do_sample else {})
    names = [name for name, neutral in lacked.items() if (getattr(generation, name, None) or neutral) != neutral]
    names += [name for name in _LACKED_TOKENS if getattr(generation, name, None) is not None]
    return names + ["bad_words_ids of several tokens"] * any(len(word) > 1 for word in generation.bad_words_ids or ())
