"""What the engine and a worker share of a Hugging Face model: its description, and the form of its batches.

The engine tokenizes, keeps every sequence's tokens and owns the page tables. So a worker holds nothing but weights,
keys and values, all of which can be computed again after its death.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from tensorpier.protocol import text
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.text import Task
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec

ENCODER_TASKS = (Task.EMBEDDING, Task.RERANK, Task.TEXT_CLASSIFICATION)

# An encoder's runner takes TOKENS, with a string of little-endian INT32 for each text, and gives FP32 VALUES of
# [texts, width]. Strings have no padding, so a batch's bytes are its tokens, and texts of any length share one.
TOKENS, VALUES = "tokens", "values"
SECOND_SEGMENT = 1 << 30  # in a token: its type id is 1
NOT_POOLED = 1 << 29  # in a token: it belongs to a prompt that the pooling leaves out
TOKEN_ID = NOT_POOLED - 1

# A decoder's runner takes no tensors, and a list of `Piece` as its params. Its outputs have a row for each piece that
# has a `sampling`, in order. The last two are there only if some piece asks for `logprobs`; with k the most that any
# asks for, they are [rows, 1 + k], and the sampled token comes first.
SAMPLED, LIKELY_TOKENS, LIKELY_LOGPROBS = "sampled", "likely_tokens", "likely_logprobs"
# In SAMPLED, for a sequence that cannot go on. The others in its step are not affected.
NOT_FINITE, GRAMMAR_FAILED = -1, -2
PAGE_TOKENS = 16
MAX_STEP_SEQUENCES = 256


class Sampling(Struct, frozen=True, array_like=True, gc=False):
    """How a sequence's next token is chosen. The draw depends only on `seed` and the token's position."""

    temperature: float = 1.0  # 0 for greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 for all
    seed: int = 0  # from 0 to 2**63 - 1
    presence_penalty: float = 0.0  # these two count generated tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this counts the prompt too, as in transformers
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # how many of the likeliest tokens to report, by the model's own distribution
    grammar: str = ""  # llguidance's, which the engine has validated

    @property
    def needs_history(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1 or self.grammar)


class Piece(Struct, array_like=True, gc=False):
    """Consecutive tokens of one sequence in a step: a chunk of its prompt, or its latest token."""

    sequence: int  # never used again
    position: int  # of the first; the keys and values of all before it are in its pages
    tokens: list[int]
    pages: bytes  # INT32, at least enough for these tokens too. Sequences with a common prefix may share some.
    sampling: Sampling | None = None  # only if these are its last tokens so far
    history: bytes = b""  # INT32: all of its tokens, if its sampling `needs_history`
    prompt_length: int = 0


class Encoding(NamedTuple):
    """What is particular to an embedder, a reranker or a text classifier."""

    width: int
    normalizes: bool = False
    lower_case: bool = False  # sentence-transformers' option, which comes before the tokenizer
    prompts: Mapping[str, str] = {}  # by name
    default_prompt: str = ""  # its text
    pools_prompt: bool = True


class Decoding(NamedTuple):
    """What is particular to a decoder."""

    pages: int  # numbered from 0
    page_bytes: int
    step_tokens: int  # the most that one step may have
    end_tokens: frozenset[int]
    defaults: Sampling  # from its generation_config.json
    chat_template: str = ""
    special_tokens: Mapping[str, str] = {}  # as a template names them, such as bos_token
    control_tokens: frozenset[str] = frozenset()  # that are plain text in a message, if its tokenizer sanitizes them


class TextDescription(NamedTuple):
    """What the engine needs to turn a Hugging Face model's requests into batches."""

    task: Task
    # Those of a pipeline, which tokenizes by itself, keep these defaults.
    tokenizer: str = ""  # the tokenizers library's JSON
    vocabulary: int = 0  # the ids that the model has an embedding for
    max_tokens: int = 0  # of one text, or of a prompt with its completion
    truncates_left: bool = False
    encoding: Encoding | None = None
    decoding: Decoding | None = None
    splits_special_tokens: bool = False  # an option of the tokenizer that its JSON does not hold


ON_REQUEST = frozenset([text.USAGE, text.INDEX, text.FINISH_REASON, text.LOGPROBS])


def signature_of(description: TextDescription) -> Signature:
    """The tensors that clients see. A pipeline's runner takes and gives just these, with a request's parameters."""

    def strings(name: str, size: int = FREE, optional: bool = False) -> TensorSpec:
        return TensorSpec(name, ElementType.BYTES, (size,), optional)

    def integers(name: str, size: int = FREE, optional: bool = False) -> TensorSpec:
        return TensorSpec(name, ElementType.INT32, (size,), optional)

    def floats(name: str, *shape: int) -> TensorSpec:
        return TensorSpec(name, ElementType.FP32, (FREE, *shape))

    width, usage = description.encoding.width if description.encoding else 0, integers(text.USAGE, 3)
    texts = [
        strings(text.TEXT_INPUT, optional=True),
        integers(text.INPUT_IDS, optional=True),
        integers(text.INPUT_LENGTHS, optional=True),
    ]
    chat = [
        strings(text.MESSAGES, 1, optional=True),
        strings(text.SAMPLING_PARAMETERS, 1, optional=True),
        *(TensorSpec(name, ElementType.BOOL, (1,), optional=True) for name in (text.STREAM, text.EXCLUDE_INPUT)),
    ]
    choices = [strings(text.TEXT_OUTPUT), integers(text.INDEX), strings(text.FINISH_REASON), strings(text.LOGPROBS)]
    tensors: dict[Task, tuple[Sequence[TensorSpec], Sequence[TensorSpec]]] = {
        Task.EMBEDDING: (texts, [floats(text.EMBEDDING, width), usage]),
        Task.RERANK: ([strings(text.QUERY, 1), strings(text.DOCUMENTS)], [floats(text.SCORES), usage]),
        Task.TEXT_CLASSIFICATION: (texts, [floats(text.SCORES, width), strings(text.LABEL), usage]),
        Task.GENERATION: ([*texts, *chat], [*choices, usage]),
        Task.IMAGE_CLASSIFICATION: ([strings(text.IMAGE)], [strings(text.RESULT)]),
        Task.OBJECT_DETECTION: ([strings(text.IMAGE)], [strings(text.RESULT)]),
        Task.TOKEN_CLASSIFICATION: ([strings(text.TEXT_INPUT)], [strings(text.RESULT)]),
        Task.TRANSLATION: ([strings(text.TEXT_INPUT)], [strings(text.TEXT_OUTPUT)]),
        Task.SPEECH_TO_TEXT: ([strings(text.AUDIO)], [strings(text.TEXT_OUTPUT)]),
    }
    inputs, outputs = ({spec.name: spec for spec in side} for side in tensors[description.task])
    return Signature(inputs, outputs)
