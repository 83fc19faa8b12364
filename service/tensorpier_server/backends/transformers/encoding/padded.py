"""Runs texts of similar lengths as the rows of a batch, which any model takes."""

import numpy as np
import torch

from tensorpier_server.backends.transformers.encoding.network import Network
from tensorpier_server.backends.transformers.encoding.pooling import pool
from tensorpier_server.backends.transformers.encoding.texts import Texts, on_device

# A run may have this share of its budget as padding, which costs about as much as another run would.
_PADDING_SHARE = 1 / 16


class Padded:
    """The `Batching` that pads on the right. With a budget of no tokens, each text runs alone."""

    def __init__(self, network: Network, budget: int) -> None:
        self.name = "padded" if budget else "one text at a time"
        self._network, self._budget = network, budget
        # The classifiers of BART and T5 fail unless all rows have equally many end tokens, and a text may spell one.
        config = network.model.config
        self._end_token: int | None = config.eos_token_id if config.is_encoder_decoder and not network.pooling else None

    def fits(self, count: int, tokens: int, longest: int) -> bool:
        return count * longest <= min(self._budget, tokens + _PADDING_SHARE * self._budget)

    def __call__(self, texts: Texts) -> torch.Tensor:
        network, count = self._network, len(texts.lengths)
        if self._differ_in_end_tokens(texts):
            return torch.cat([self(text) for text in texts.parts(lambda *_: False)])
        is_token = np.arange(texts.longest) < texts.lengths[:, None]
        table = np.zeros((3, *is_token.shape), np.int64)
        table[0], table[1] = network.pad_id, is_token
        table[0][is_token] = texts.ids
        table[2][is_token] = texts.type_ids
        ids, mask, types = on_device(table, network.device)
        more = {"token_type_ids": types} if network.reads_types else {}
        outputs = network.model(input_ids=ids, attention_mask=mask, **more)
        if not network.pooling:
            logits: torch.Tensor = outputs.logits
            return logits.float()
        return pool(network.pooling, outputs[0].flatten(0, 1), texts, np.arange(count) * texts.longest)

    def trim(self) -> None:
        """It keeps nothing."""

    def _differ_in_end_tokens(self, texts: Texts) -> bool:
        if self._end_token is None:
            return False
        return bool(np.ptp(np.add.reduceat(texts.ids == self._end_token, texts.starts, dtype=np.int64)))
