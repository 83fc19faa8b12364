"""The calls of Hugging Face models, as the inputs and outputs of an ordinary model."""

import json
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from tensorpier import _requests
from tensorpier._results import Outputs
from tensorpier.protocol import text
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.parameters import ParameterValue
from tensorpier.protocol.tensors import Array

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

# The pieces are those of one text, as they come.
_NOT_FOR_PIECES = {"n": 1, "logprobs": False, "top_logprobs": 0, "stream": True}


class Sampling(TypedDict, total=False):
    """How a text is generated, under OpenAI's names. What is left out takes the model's own default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    response_format: Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, bool | int | str] | None
    ignore_eos: bool | None
    truncate: bool | None


class TextCall(NamedTuple):
    """A model's inputs and parameters, and the one output that is wanted."""

    inputs: dict[str, Array]
    output: str
    parameters: dict[str, ParameterValue]
    is_lone: bool = False  # one text came in place of a list, so one result is due


def embed(texts: str | Iterable[str], dimensions: int | None, prompt_name: str | None, truncate: bool) -> TextCall:
    parameters = _given(dimensions=dimensions, prompt_name=prompt_name, truncate=truncate or None)
    return TextCall({text.TEXT_INPUT: _strings("texts", texts)}, text.EMBEDDING, parameters, isinstance(texts, str))


def rerank(query: str, documents: str | Iterable[str], truncate: bool) -> TextCall:
    if not isinstance(query, str):
        raise Cause.BAD_REQUEST.error(f"query must be one string, but is of type {type(query).__name__}")
    inputs = {text.QUERY: _strings("query", query), text.DOCUMENTS: _strings("documents", documents)}
    return TextCall(inputs, text.SCORES, _given(truncate=truncate or None))


def generate(prompt: Prompt, sampling: Mapping[str, Any]) -> TextCall:
    for name, neutral in _NOT_FOR_PIECES.items():
        if sampling.get(name) not in (None, neutral):
            raise Cause.BAD_REQUEST.error(f"generate yields the pieces of one text, so it takes no {name}; use stream")
    inputs = {text.SAMPLING_PARAMETERS: _json("the sampling fields", {**sampling, text.STREAM: True})}
    if isinstance(prompt, str):
        inputs[text.TEXT_INPUT] = _strings("the prompt", prompt)
    elif isinstance(prompt, Sequence) and all(isinstance(message, Mapping) for message in prompt):
        inputs[text.MESSAGES] = _json("the messages", prompt)
    else:
        raise Cause.BAD_REQUEST.error("generate takes one string, or a list of dicts that have a role and a content")
    return TextCall(inputs, text.TEXT_OUTPUT, {})


def pieces(responses: Generator[Outputs[Array], None, None]) -> Generator[str, None, None]:
    with closing(responses):
        yield from filter(None, map(_piece_in, responses))


async def pieces_async(responses: AsyncGenerator[Outputs[Array], None]) -> AsyncGenerator[str, None]:
    async with aclosing(responses):
        async for outputs in responses:
            if piece := _piece_in(outputs):
                yield piece


def _piece_in(outputs: Outputs[Array]) -> str:
    return b"".join(outputs[text.TEXT_OUTPUT].tolist()).decode()


def _given(**parameters: Any) -> dict[str, ParameterValue]:
    return _requests.custom_parameters({name: value for name, value in parameters.items() if value is not None})


def _strings(label: str, texts: str | Iterable[str]) -> Array:
    is_list = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping)
    listed: list[Any] = list(texts) if is_list else [texts]
    try:
        return np.fromiter(map(str.encode, listed), np.object_, len(listed))
    except TypeError:
        raise Cause.BAD_REQUEST.error(f"{label} must be a string or a list of strings") from None
    except UnicodeEncodeError as failure:
        raise Cause.BAD_REQUEST.error(f"{label} cannot be written as UTF-8: {failure}") from None


def _json(label: str, value: object) -> Array:
    try:
        return _strings(label, json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain))
    except (TypeError, ValueError) as failure:
        raise Cause.BAD_REQUEST.error(f"{label} cannot be written as JSON: {failure}") from None


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
