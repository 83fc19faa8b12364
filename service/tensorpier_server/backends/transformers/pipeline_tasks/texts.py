"""Tokenizes a pipeline's texts within its model's limits."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from tensorpier_server.backends.transformers.checkpoint import Checkpoint
from tensorpier_server.backends.transformers.pipeline_tasks import interrupts
from tensorpier_server.backends.transformers.pipeline_tasks.base import Row

# Tokenizing cannot be interrupted, so a text that is far too long is not tokenized whole.
_CHARACTERS_PER_TOKEN = 64
_UNSTATED_MAX_TOKENS = 512
_NO_LIMIT = 10**6  # a tokenizer without a limit reports a vast one
ADVICE = "split it, or set `truncate`"


class Texts:
    """A model's tokenizer, and the limit of its texts. Hold `lock` for any use, as each call sets its truncation."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self.tokenizer = checkpoint.tokenizer()
        self.lock = threading.Lock()
        self._vocabulary = model.get_input_embeddings().num_embeddings
        positions = getattr(model.config, "max_position_embeddings", None) or getattr(model.config, "n_positions", 0)
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if (unused := getattr(table, "padding_idx", None)) is not None:  # RoBERTa's positions start after it
            positions -= unused + 1
        limits = [limit for limit in (positions, self.tokenizer.model_max_length) if 0 < limit < _NO_LIMIT]
        self.max_tokens: int = min(limits, default=_UNSTATED_MAX_TOKENS)

    def read(self, row: Row, truncate: bool) -> str:
        try:
            text = row.content.decode()
        except UnicodeDecodeError as failure:
            raise row.refusal(f"is not UTF-8, at byte {failure.start}") from None
        if len(text) > (most := _CHARACTERS_PER_TOKEN * self.max_tokens) and not truncate:
            raise row.refusal(f"has {len(text)} characters, and the model takes {self.max_tokens} tokens; {ADVICE}")
        return text[:most]

    def encode(self, row: Row, text: str, truncate: bool, **options: bool) -> dict[str, list[Any]]:
        interrupts.check()
        cut = {"truncation": True, "max_length": self.max_tokens} if truncate else {"verbose": False}
        encoded = dict(self.tokenizer(text, **cut, **options))
        if (length := len(ids := encoded["input_ids"])) > self.max_tokens:
            raise row.refusal(f"has {length} tokens, and the model takes {self.max_tokens}; {ADVICE}")
        if max(ids, default=0) >= self._vocabulary:  # on a GPU, its lookup would end the worker
            raise row.refusal(f"has the token {max(ids)}, which the model has no embedding for")
        return encoded

    def padded(self, texts: Sequence[list[int]], device: torch.device) -> dict[str, torch.Tensor]:
        longest, pad = max(map(len, texts)), self.tokenizer.pad_token_id or 0
        ids = [text + [pad] * (longest - len(text)) for text in texts]
        mask = [[1] * len(text) + [0] * (longest - len(text)) for text in texts]
        return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}
