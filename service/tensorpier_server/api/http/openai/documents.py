"""The bodies of OpenAI's routes. The replies are encoded from these, and all of them fill the OpenAPI page."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

_Texts = Annotated[Raw, Meta(description="A text, a list of texts, the model's own token ids, or lists of them.")]
_Truncate = Annotated[bool | None, Meta(description="Cut what is too long for the model, instead of refusing it.")]


class ModelCard(Struct, kw_only=True, tag_field="object", tag="model"):
    """A model that the caller may use. `created` is when the server started."""

    id: str
    created: int
    owned_by: str = "tensorpier"


class ModelList(Struct, tag_field="object", tag="list"):
    """The models that the caller may use, whether or not they are loaded."""

    data: list[ModelCard]


class EmbeddingRequest(Struct):
    """`prompt_name` chooses one of the model's sentence-transformers prompts."""

    model: str
    input: _Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: _Truncate = None


class PromptUsage(Struct):
    """The tokens that an encoder read."""

    prompt_tokens: int
    total_tokens: int


class Embedding(Struct, tag_field="object", tag="embedding"):
    """In base64, the values are little-endian FP32."""

    index: int
    embedding: list[float] | memoryview


class EmbeddingList(Struct, tag_field="object", tag="list"):
    """An embedding for each text, in order."""

    model: str
    usage: PromptUsage
    data: list[Embedding]


class TextDocument(Struct, forbid_unknown_fields=True, gc=False):
    """A document to rank."""

    text: str


class RerankRequest(Struct):
    """Without `top_n`, every document is in the results."""

    model: str
    query: str
    documents: list[str | TextDocument]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None
    truncate: _Truncate = None


class RerankResult(Struct, omit_defaults=True, gc=False):
    """`index` is the document's place in the request."""

    index: int
    relevance_score: float
    document: TextDocument | None = None


class Ranking(Struct):
    """The best document comes first."""

    id: str
    model: str
    usage: PromptUsage
    results: list[RerankResult]


class StreamOptions(Struct, forbid_unknown_fields=True):
    """With `include_usage`, the last chunk has the usage and no choices. Chunks are never padded."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _Sampled(Struct, kw_only=True):
    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    response_format: dict[str, Any] | None = None
    ignore_eos: bool | None = None
    truncate: _Truncate = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class ChatRequest(_Sampled, kw_only=True):
    """Sampling fields that are left out take the model's own defaults."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    chat_template_kwargs: dict[str, bool | int | str] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None


class CompletionRequest(_Sampled, kw_only=True):
    """No chat template is applied. `max_tokens` is 16 if it is left out, and null for as many as fit."""

    prompt: _Texts
    logprobs: int | None = None


class CachedTokens(Struct):
    """How many of the prompt's tokens were not computed again."""

    cached_tokens: int


class CompletionUsage(Struct):
    """The tokens of a request's prompts, and of all its choices."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class ChatMessage(Struct, gc=False):
    """The model's answer."""

    content: str
    role: str = "assistant"
    refusal: None = None


class ChatLogprobs(Struct, gc=False):
    """`content` has `token`, `logprob`, `bytes` and `top_logprobs` for each token."""

    content: Raw
    refusal: None = None


class ChatChoice(Struct, gc=False):
    """One of a chat's `n` answers."""

    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class Delta(Struct, omit_defaults=True, gc=False):
    """What a chunk adds to an answer."""

    content: str | None = None
    role: str | None = None


class ChatChunkChoice(Struct, gc=False):
    """A piece of one of a chat's answers."""

    index: int
    delta: Delta
    logprobs: ChatLogprobs | None = None
    finish_reason: str | None = None


class TextLogprobs(Struct, gc=False):
    """Each list has an item for each token. `text_offset` counts characters from the start of the choice's text."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None]]
    text_offset: list[int]


class TextChoice(Struct, gc=False):
    """A completion, or in a stream a piece of one. Each prompt's `n` choices follow each other."""

    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None


class Completion(Struct, gc=False):
    """A whole reply, or a chunk of a stream. Its choices are a `ChatChoice`, `ChatChunkChoice` or `TextChoice`."""

    id: str
    object: Literal["chat.completion", "chat.completion.chunk", "text_completion"]
    created: int
    model: str
    usage: CompletionUsage | UnsetType | None = UNSET
    choices: list[Any] = []


class TranscriptionRequest(Struct):
    """A multipart form."""

    file: Annotated[Raw, Meta(extra_json_schema={"type": "string", "format": "binary"})]
    model: str
    language: str = ""
    response_format: Literal["json", "text"] = "json"


class Transcription(Struct):
    """What was said."""

    text: str
