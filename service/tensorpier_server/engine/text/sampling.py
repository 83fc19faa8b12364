"""The sampling fields of a request for generation, under OpenAI's names."""

import contextlib
import secrets
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tensorpier.protocol import text
from tensorpier.protocol.errors import Cause
from tensorpier_server.engine.text.inputs import fields_of
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.spec.text import Sampling
from tensorpier_server.tenants.request_context import RequestContext

MAX_FIELD_BYTES = 64 * 1024
MAX_CHOICES = 128
_SEEDS = 2**63
# A parameter can hold a list or an object only as JSON.
_AS_JSON = ("logit_bias", "response_format", "stop", "chat_template_kwargs")

_Positive = Annotated[int, Meta(gt=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=256)]


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any]


class _ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class SamplingFields(msgspec.Struct):
    """None leaves a field to the model's generation_config.json."""

    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] = {}
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    seed: int | None = None
    n: Annotated[int, Meta(gt=0, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    response_format: _ResponseFormat | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}
    ignore_eos: bool = False
    truncate: bool = False
    stream: bool = False
    exclude_input_in_output: bool = True

    @property
    def stops(self) -> list[str]:
        return [each for each in ([self.stop] if isinstance(self.stop, str) else self.stop) if each]

    @property
    def schema(self) -> dict[str, Any] | None:
        if (wanted := self.response_format) is None:
            return None
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise Cause.BAD_REQUEST.error(
                "a response_format needs both the type json_schema and a json_schema, or neither"
            )
        if wanted.json_schema is not None:
            return wanted.json_schema.schema
        return {"type": "object"} if wanted.type == "json_object" else None


def read_fields(model: TextModel, inputs: Tensors, context: RequestContext) -> SamplingFields:
    """From the request's parameters and its inputs, which go first."""
    given: dict[str, Any] = dict(context.extras.parameters) if context.extras else {}
    for name in _AS_JSON:
        if isinstance(value := given.get(name), str) and value.startswith("[" if name == "stop" else "{"):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                given[name] = msgspec.json.decode(value, type=list[str] if name == "stop" else dict)
    if text.SAMPLING_PARAMETERS in inputs:
        if len(written := inputs[text.SAMPLING_PARAMETERS][0]) > MAX_FIELD_BYTES:
            raise Cause.TOO_LARGE.error(f"the sampling fields are {len(written)} bytes; the limit is {MAX_FIELD_BYTES}")
        try:
            given |= msgspec.json.decode(written or b"{}", type=dict)
        except (msgspec.DecodeError, ValueError, RecursionError) as failure:
            raise Cause.BAD_REQUEST.error(f"{text.SAMPLING_PARAMETERS} is not a JSON object: {failure}") from None
    given |= {name: bool(inputs[name][0]) for name in (text.STREAM, text.EXCLUDE_INPUT) if name in inputs}
    fields = fields_of(given, SamplingFields, model.target.label)
    if not fields.exclude_input_in_output and text.TEXT_INPUT not in inputs:
        raise Cause.BAD_REQUEST.error(f"{text.EXCLUDE_INPUT} is false, but only a {text.TEXT_INPUT} can be repeated")
    if fields.chat_template_kwargs and text.MESSAGES not in inputs:
        raise Cause.BAD_REQUEST.error(f"chat_template_kwargs needs {text.MESSAGES}")
    if len({fields.max_tokens, fields.max_completion_tokens} - {None}) > 1:
        raise Cause.BAD_REQUEST.error("max_tokens and max_completion_tokens differ; give one of them")
    fields.max_tokens = fields.max_tokens or fields.max_completion_tokens
    if fields.top_logprobs and not fields.logprobs:
        raise Cause.BAD_REQUEST.error("top_logprobs needs logprobs to be true")
    if fields.ignore_eos and fields.schema is not None:
        raise Cause.BAD_REQUEST.error("ignore_eos cannot go with a response_format, as JSON has an end")
    if wrong := [token for token in fields.logit_bias if not 0 <= token < model.text.vocabulary]:
        raise Cause.BAD_REQUEST.error(
            f"logit_bias names the token {wrong[0]}, but {model.target.label} has 0 to {model.text.vocabulary - 1}"
        )
    return fields


def sampling_for(model: TextModel, fields: SamplingFields, grammar: str, choice: int) -> Sampling:
    """Each of a prompt's choices has the seed after that of the one before."""
    assert model.text.decoding is not None
    defaults = model.text.decoding.defaults
    temperature = defaults.temperature if fields.temperature is None else fields.temperature
    top_p = defaults.top_p if fields.top_p is None else fields.top_p
    top_k = defaults.top_k if fields.top_k is None else fields.top_k
    return Sampling(
        temperature if top_p else 0.0,
        top_p or 1.0,
        top_k if 0 < top_k < model.text.vocabulary else 0,
        secrets.randbelow(_SEEDS) if fields.seed is None else (fields.seed + choice) % _SEEDS,
        fields.presence_penalty,
        fields.frequency_penalty,
        fields.repetition_penalty or defaults.repetition_penalty,
        fields.logit_bias | defaults.logit_bias,
        fields.top_logprobs if fields.logprobs else None,
        grammar,
    )
