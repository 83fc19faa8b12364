"""Tells a Hugging Face model's task from its files."""

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.text import Task
from tensorpier_server.backends.transformers.checkpoint import Checkpoint

_BY_ENDING = {
    "ForCausalLM": Task.GENERATION,
    "LMHeadModel": Task.GENERATION,
    "ForImageClassification": Task.IMAGE_CLASSIFICATION,
    "ForImageClassificationWithTeacher": Task.IMAGE_CLASSIFICATION,
    "ForObjectDetection": Task.OBJECT_DETECTION,
    "ForTokenClassification": Task.TOKEN_CLASSIFICATION,
    "ForCTC": Task.SPEECH_TO_TEXT,
}


def task_of(checkpoint: Checkpoint) -> Task:
    from transformers.models.auto import modeling_auto as auto

    config = checkpoint.config
    architecture = next(iter(config.architectures or []), "")
    saved_as = checkpoint.json("config_sentence_transformers.json").get("model_type")
    if saved_as not in (None, "SentenceTransformer", "CrossEncoder"):
        raise Cause.NOT_OFFERED.error(f"it is a sentence-transformers {quoted(str(saved_as))}, which is not served")
    if saved_as != "CrossEncoder" and (checkpoint.folder / "modules.json").exists():
        return Task.EMBEDDING
    if saved_as == "CrossEncoder" or architecture.endswith("ForSequenceClassification"):
        is_ranker = config.num_labels == 1 or not architecture.endswith("ForSequenceClassification")
        return Task.RERANK if is_ranker else Task.TEXT_CLASSIFICATION
    for ending, task in _BY_ENDING.items():
        if architecture.endswith(ending):
            return task
    if architecture in auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES.values():
        return Task.SPEECH_TO_TEXT
    if config.is_encoder_decoder and architecture in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values():
        return Task.TRANSLATION
    # A text encoder with no head. One saved with its pretraining head has not been tuned to embed.
    is_text_encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if is_text_encoder and architecture == auto.MODEL_MAPPING_NAMES.get(config.model_type):
        return Task.EMBEDDING
    what = f"its architecture, {quoted(architecture)}," if architecture else "its config.json"
    raise Cause.BAD_REQUEST.error(f"{what} does not tell a task that is served; set `task` to one of {', '.join(Task)}")
