"""An embedder's or a classifier's transformers model, with what its inputs and outputs mean."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from tensorpier_server.backends.transformers.encoding.texts import Texts


class Network:
    """A model whose result for a text is either its pooled states or, with no `pooling`, its logits."""

    def __init__(self, model: Any, tokenizer: Any, pooling: Sequence[str]) -> None:
        config = model.config
        self.model, self.pooling = model, pooling
        self.device: torch.device = model.device
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        # A decoder's classifier finds each text's end by this id.
        own_pad = getattr(config, "pad_token_id", None)
        self.pad_id: int = own_pad if isinstance(own_pad, int) and 0 <= own_pad < self.vocabulary else 0
        self.takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self.reads_types = (
            self.takes_types
            and "token_type_ids" in tokenizer.model_input_names
            and getattr(config, "type_vocab_size", 2) > 1
        )
        # RoBERTa and its kin count positions from after the padding's, so their table takes that many fewer tokens.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        self.pad_position: int | None = getattr(table, "padding_idx", None)
        positions = getattr(config, "max_position_embeddings", None) or -1
        unused = 0 if self.pad_position is None else self.pad_position + 1
        self.most_tokens: int | None = positions - unused if positions > 0 else None


class Batching(Protocol):
    """A way to put several texts through a network at once."""

    name: str

    def fits(self, count: int, tokens: int, longest: int) -> bool:
        """Whether such texts are to share one run."""

    def __call__(self, texts: Texts) -> torch.Tensor:
        """FP32, with a row for each text."""

    def trim(self) -> None: ...
