"""The per-model settings, which a `[model.NAME]` table and the `parameters` of a config.pbtxt share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.text import Task
from tensorpier_server.common.sizes import Bytes

_LARGEST_BATCH_SIZE = 2**31 - 1  # as in Triton's config
_OF_PROCESSES = ("interpreter", "instance_memory")
# A Python model reads its `parameters` itself, where a key such as `precision` or `max_batch_size` has its own meaning.
_OF_PYTHON = (*_OF_PROCESSES, "batch_across_tenants")
# Python models often have `parameters` of these names, with meanings of their own.
OF_CHECKPOINTS = ("task", "trust_remote_code", "kv_cache_memory")
_TASK_ALIASES = {
    **dict.fromkeys(["feature-extraction", "sentence-similarity", "embeddings", "embed"], Task.EMBEDDING),
    **dict.fromkeys(["text-ranking", "reranking", "reranker"], Task.RERANK),
    **dict.fromkeys(["sentiment-analysis", "sequence-classification"], Task.TEXT_CLASSIFICATION),
    **dict.fromkeys(["generation", "generate", "chat", "conversational"], Task.GENERATION),
    **dict.fromkeys(["speech-to-text", "transcription", "asr"], Task.SPEECH_TO_TEXT),
    "ner": Task.TOKEN_CLASSIFICATION,
    "text2text-generation": Task.TRANSLATION,
}


def _lowered(given: object) -> object:
    return given.strip().lower() if isinstance(given, str) else given


def _task_named(given: object) -> object:
    name = str(_lowered(given)).replace("_", "-")
    return _TASK_ALIASES.get(name, name)


def _not_a_switch(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError("it must be a number of rows")
    return given


def _comma_separated(given: object) -> object:
    """TOML can also give the names as a list, or as a table of pad values."""
    if isinstance(given, dict):
        return ",".join(f"{name}={value}" for name, value in given.items())
    return ",".join(map(str, given)) if isinstance(given, list) else given


_Switch = Annotated[bool, BeforeValidator(_lowered)]
_Names = Annotated[str, BeforeValidator(_comma_separated)]


class ModelSettings(BaseModel):
    """How the operator wants a model to run. A key that was not given leaves the choice to the model's config."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    precision: Annotated[Literal["fp16", "bf16"], BeforeValidator(_lowered)] | None = None
    compile: _Switch = False
    cuda_graphs: _Switch = True
    max_batch_size: Annotated[int, Field(ge=0, le=_LARGEST_BATCH_SIZE), BeforeValidator(_not_a_switch)] | None = None
    batch_across_tenants: _Switch | None = None
    pad_inputs: _Names = ""
    trim_outputs: _Names | None = None
    interpreter: str = ""
    instance_memory: Annotated[Bytes, Field(gt=0)] | None = None
    task: Annotated[Task, BeforeValidator(_task_named)] | None = None
    trust_remote_code: _Switch = False
    kv_cache_memory: Annotated[Bytes, Field(ge=0)] | None = None

    @classmethod
    def from_parameters(
        cls, parameters: Mapping[str, str], origin: str, of_checkpoint: bool = False, is_python: bool = False
    ) -> Self:
        """Reads our keys among a config's `parameters`, in any case. The rest are the model's, or other servers'."""
        keys = _OF_PYTHON if is_python else cls.model_fields.keys() - (() if of_checkpoint else OF_CHECKPOINTS)
        ours = {key.lower(): value for key, value in parameters.items() if key.lower() in keys}
        try:
            return cls.model_validate(ours)
        except ValidationError as failure:
            problem = failure.errors()[0]
            raise Cause.BAD_REQUEST.error(
                f"the parameter {problem['loc'][0]} of {origin} is wrong: {problem['msg']:.300}"
            ) from None

    def given(self) -> dict[str, Any]:
        """The settings that were written, without the defaults, and without those of a Python model's processes."""
        return {key: value for key, value in self._written().items() if key not in _OF_PROCESSES}

    def as_parameters(self) -> dict[str, str]:
        return {
            key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in self.given().items()
        }

    def overridden_by(self, other: "ModelSettings") -> Self:
        return self.model_copy(update=other._written())

    def _written(self) -> dict[str, Any]:
        return self.model_dump(include=set(ModelSettings.model_fields), exclude_unset=True, exclude_none=True)


class ModelTable(ModelSettings):
    """One `[model.NAME]` table. Without a `source`, it configures the model of that name in the `models` folder."""

    source: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, given: object) -> object:
        if not isinstance(given, str | dict):
            raise ValueError("it must be a source or a table; the server's own settings go above the first table")
        return {"source": given} if isinstance(given, str) else given
