"""Runs texts end to end in one row with no padding, under a model's own code and our attention."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array
from tensorpier_server.backends.buckets import round_up
from tensorpier_server.backends.cuda_graphs import BucketGraphs
from tensorpier_server.backends.transformers.checkpoint import Checkpoint
from tensorpier_server.backends.transformers.encoding.attention import ByLength, ByStarts, Kernel, Layout
from tensorpier_server.backends.transformers.encoding.network import Network
from tensorpier_server.backends.transformers.encoding.pooling import pool
from tensorpier_server.backends.transformers.encoding.texts import Texts, on_device
from tensorpier_server.devices.torch_types import FROM_TORCH
from tensorpier_server.spec.backends import TRANSFORMERS
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.shape_rules import Shapes
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec
from tensorpier_server.spec.tensors import Tensors

# A classifier's pooling, and its layers after that, which take [texts, 1, width].
_Head = tuple[Sequence[str], Callable[[torch.Tensor], torch.Tensor]]
_HEADS: dict[str, Callable[[Any], _Head]] = {
    "bert": lambda model: (["cls"], lambda first: model.classifier(model.bert.pooler(first))),
    "distilbert": lambda model: (["cls"], lambda first: model.classifier(model.pre_classifier(first).relu())),
    "modernbert": lambda model: ([model.config.classifier_pooling], lambda each: model.classifier(model.head(each))),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert", "electra"], lambda model: (["cls"], model.classifier)),
}
# In these families tokens meet only in attention. In any other, one tenant's text might reach the next one's.
_EMBEDDERS = {*_HEADS, "albert", "nomic_bert", "eurobert", "llama", "mistral", "qwen2", "qwen3", "gemma3_text"}

_TOKENS, _STARTS, _STATES = "tokens", "starts", "states"
_SMALLEST_BUCKET = 32
# A kernel is launched for this length in every slot. Longer texts keep the device busy without a graph.
_LONGEST_IN_A_GRAPH = 512
_TOKENS_FOR_A_SLOT = (32, 8, 1)


def can_pack(network: Network) -> bool:
    """Not with code from the model's repository, whatever family it claims."""
    is_built_in = type(network.model).__module__.startswith("transformers.models.")
    return is_built_in and network.model.config.model_type in (_EMBEDDERS if network.pooling else _HEADS)


class Packed:
    """The `Batching` for any device. The model's attention must have been set to ours."""

    name = "packed"

    def __init__(self, network: Network, budget: int) -> None:
        self._network, self._budget = network, budget
        self._pooling, self._head = network.pooling, None
        if not network.pooling:
            self._pooling, self._head = _HEADS[network.model.config.model_type](network.model)

    def fits(self, count: int, tokens: int, longest: int) -> bool:
        return tokens <= self._budget

    def __call__(self, texts: Texts) -> torch.Tensor:
        states = self._states(texts)
        vectors = pool(self._pooling, states, texts, texts.starts)
        return vectors if self._head is None else self._head(vectors[:, None].to(states.dtype)).flatten(1).float()

    def trim(self) -> None:
        """It keeps nothing."""

    def _states(self, texts: Texts) -> torch.Tensor:
        # oneDNN makes a kernel for each number of rows, and keeps only so many.
        size = round_up(tokens := len(texts.tokens), 5)
        return _forward(self._network, self._table(texts, size), ByLength(texts.lengths, size - tokens))

    def _table(self, texts: Texts, size: int) -> torch.Tensor:
        """Each token's id, position and type, and then zeros for spare tokens that belong to no text."""
        network, table = self._network, np.zeros((3, size), np.int64)
        ids, positions, types = table[:, : len(texts.tokens)]
        ids[:] = texts.ids
        if network.pad_position is None:
            positions[:] = texts.positions
        else:  # as RoBERTa counts them, which skips a padding token within a text
            counts = ids != network.pad_position
            before = counts.cumsum() - counts
            positions[:] = network.pad_position + counts * (1 + before - texts.for_tokens(before[texts.starts]))
        if network.reads_types:
            types[:] = texts.type_ids
        return on_device(table, network.device)


class PackedInBuckets(Packed):
    """The `Batching` for a device with a kernel for all lengths. Its rows have few sizes, so graphs can serve them."""

    def __init__(self, network: Network, budget: int, kernel: Kernel) -> None:
        super().__init__(network, budget)
        self._kernel = kernel
        self._graphs: BucketGraphs | None = None

    def use_graphs(self, checkpoint: Checkpoint, tolerance: float) -> None:
        from tensorpier_server.backends.torch.fast_paths import RECORDERS

        network = self._network
        if not checkpoint.options.cuda_graphs or (recorder := RECORDERS.get(network.device.type)) is None:
            return
        states = next(each for each in ElementType if each.dtype == FROM_TORCH[network.model.dtype])
        inputs = [TensorSpec(_TOKENS, ElementType.INT64, (3, FREE)), TensorSpec(_STARTS, ElementType.INT32, (FREE,))]
        signature = Signature({each.name: each for each in inputs}, {_STATES: TensorSpec(_STATES, states, None)})
        run = partial(_forward_by_starts, network, self._kernel, _LONGEST_IN_A_GRAPH)
        self._graphs = BucketGraphs(
            Description(signature, RowVerdict.MIXED, "", TRANSFORMERS, {}),
            checkpoint.options,
            checkpoint.device,
            partial(recorder, run),
            run,
            tolerance,
            partial(_probe, network.vocabulary),
        )

    def trim(self) -> None:
        if self._graphs is not None:
            self._graphs.trim()

    def _states(self, texts: Texts) -> torch.Tensor:
        count, tokens = len(texts.lengths), len(texts.tokens)
        size = max(_SMALLEST_BUCKET, round_up(tokens, 3))
        slots = next(slots for each in _TOKENS_FOR_A_SLOT if (slots := -(-size // each)) >= count)
        starts = np.full(slots + 1, tokens, np.int32)
        starts[:count] = texts.starts
        inputs = {_TOKENS: self._table(texts, size), _STARTS: on_device(starts, self._network.device)}
        graphs = self._graphs if texts.longest <= _LONGEST_IN_A_GRAPH else None
        replayed = None if graphs is None else graphs.run(inputs, (_STATES,))
        return (replayed or _forward_by_starts(self._network, self._kernel, texts.longest, inputs))[_STATES]


def _forward(network: Network, table: torch.Tensor, layout: Layout) -> torch.Tensor:
    ids, positions, types = table[:, None]
    more = {"token_type_ids": types} if network.takes_types else {}
    states: torch.Tensor = network.model.base_model(input_ids=ids, position_ids=positions, layout=layout, **more)[0]
    return states[0]


def _forward_by_starts(
    network: Network, kernel: Kernel, longest: int, inputs: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    return {_STATES: _forward(network, inputs[_TOKENS], ByStarts(kernel, inputs[_STARTS], longest))}


def _probe(vocabulary: int, shapes: Shapes, seed: int) -> Tensors:
    """Texts that fill a bucket, since the states of spare tokens are whatever the memory held."""
    size, slots, random = shapes[_TOKENS][1], shapes[_STARTS][0] - 1, np.random.default_rng(seed)
    table = np.zeros((3, size), np.int64)
    table[0], table[1] = random.integers(vocabulary, size=size), random.integers(8, size=size)
    starts: Array = ((np.arange(slots + 1) + random.random(slots + 1)) * size / slots).astype(np.int32).clip(max=size)
    starts[0] = 0
    return {_TOKENS: table, _STARTS: starts}
