"""Token classification, such as of named entities."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
import transformers
from transformers.pipelines.token_classification import AggregationStrategy

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.transformers.checkpoint import Checkpoint
from tensorpier_server.backends.transformers.pipeline_tasks.base import Parameters, Row, in_groups
from tensorpier_server.backends.transformers.pipeline_tasks.texts import Texts

_GROUP_TOKENS = 2048
# In these families a mask hides padding from every layer. Others, such as ConvBERT and FNet, mix it into the text.
_MASKING = {"albert", "bert", "camembert", "deberta", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}


class TokenParameters(Parameters, frozen=True):
    """The parameters of a request for token classification."""

    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "none"
    truncate: bool = False


class TokenClassification:
    """The labelled tokens, or groups of tokens, of each text."""

    parameters = TokenParameters

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model = checkpoint.model(transformers.AutoModelForTokenClassification)
        self._texts = Texts(checkpoint, self.model)
        if not self._texts.tokenizer.is_fast:
            raise Cause.NOT_OFFERED.error("its tokenizer has no tokenizer.json, and so cannot tell where a token is")
        pipeline: Any = transformers.TokenClassificationPipeline
        self._steps = pipeline(model=self.model, tokenizer=self._texts.tokenizer, device=checkpoint.torch_device)
        config = self.model.config
        self._may_pad = config.model_type in _MASKING or (
            config.model_type == "deberta-v2" and not getattr(config, "conv_kernel_size", 0)
        )
        self.reported: Mapping[str, str] = {"max_tokens": str(self._texts.max_tokens)}

    def answer(self, rows: Sequence[Row], parameters: TokenParameters) -> Sequence[object]:
        strategy = AggregationStrategy(parameters.aggregation_strategy)
        return in_groups(
            [self._encode(row, parameters.truncate) for row in rows],
            _length,
            self._fits,
            lambda group: self._run(group, strategy),
        )

    def _encode(self, row: Row, truncate: bool) -> dict[str, Any]:
        text = self._texts.read(row, truncate)
        with self._texts.lock:
            encoded = self._texts.encode(
                row, text, truncate, return_special_tokens_mask=True, return_offsets_mapping=True
            )
        return {**encoded, "sentence": text}

    def _fits(self, group: list[dict[str, Any]], text: dict[str, Any]) -> bool:
        shortest, length = _length(group[0]), _length(text)
        longest = shortest * 1.25 + 8 if self._may_pad and shortest else shortest
        return length <= longest and (len(group) + 1) * length <= _GROUP_TOKENS

    def _run(self, group: list[dict[str, Any]], strategy: AggregationStrategy) -> list[object]:
        if not _length(group[0]):
            return [[] for _ in group]
        inputs = self._texts.padded([text["input_ids"] for text in group], self.model.device)
        if "token_type_ids" in group[0]:
            types = self._texts.padded([text["token_type_ids"] for text in group], self.model.device)
            inputs["token_type_ids"] = types["input_ids"] * types["attention_mask"]
        answers = []
        for text, logits in zip(group, self.model(**inputs).logits.float().cpu(), strict=True):
            outputs = {
                "logits": logits[None, : _length(text)],
                "sentence": text["sentence"],
                "input_ids": [np.array(text["input_ids"])],
                "offset_mapping": [text["offset_mapping"]],
                "special_tokens_mask": torch.tensor([text["special_tokens_mask"]]),
            }
            with self._texts.lock:
                answers.append(self._steps.postprocess([outputs], strategy))
        return answers


def _length(text: dict[str, Any]) -> int:
    return len(text["input_ids"])
