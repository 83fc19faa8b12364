"""The tasks of Hugging Face models, and the names of their tensors."""

from enum import StrEnum


class Task(StrEnum):
    """What a Hugging Face model is served for. Its config reports this as the parameter `task`."""

    EMBEDDING = "embedding"
    RERANK = "rerank"
    TEXT_CLASSIFICATION = "text-classification"
    GENERATION = "text-generation"
    IMAGE_CLASSIFICATION = "image-classification"
    OBJECT_DETECTION = "object-detection"
    TOKEN_CLASSIFICATION = "token-classification"
    TRANSLATION = "translation"
    SPEECH_TO_TEXT = "automatic-speech-recognition"


# Inputs
TEXT_INPUT = "text_input"
INPUT_IDS, INPUT_LENGTHS = "input_ids", "input_lengths"  # the texts' token ids end to end, and how many each has
QUERY, DOCUMENTS = "query", "documents"
MESSAGES = "messages"  # a chat as JSON
SAMPLING_PARAMETERS = "sampling_parameters"  # JSON, whose fields may also be the request's parameters
STREAM = "stream"
EXCLUDE_INPUT = "exclude_input_in_output"  # clients of Triton's vLLM backend send it
IMAGE, AUDIO = "image", "audio"  # files

# Outputs
EMBEDDING, SCORES, LABEL, TEXT_OUTPUT = "embedding", "scores", "label", "text_output"
RESULT = "result"  # what transformers' pipeline returns, as JSON
# These come only when a request names them.
USAGE = "usage"  # the request's prompt tokens, generated tokens, and prompt tokens that were cached
INDEX, FINISH_REASON, LOGPROBS = "index", "finish_reason", "logprobs"  # for each row of `text_output`
