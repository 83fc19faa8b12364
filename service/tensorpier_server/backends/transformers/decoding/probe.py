"""The self-check of a decoder: sequences that share steps must get the logits that each gets alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorpier.protocol.element_types import ElementType
from tensorpier_server.backends import self_check
from tensorpier_server.backends.transformers.decoding.step import Step
from tensorpier_server.devices.torch_types import FROM_TORCH
from tensorpier_server.spec.text import PAGE_TOKENS, Piece, Sampling

_TABLES = ([4, 0, 2], [3, 1], [5])
PAGES = sum(map(len, _TABLES))
_MOST_COMPARED = 2048  # of a row of logits
_GREEDY = Sampling(temperature=0)


def tolerance(dtype: torch.dtype) -> float:
    """A decoder's products are never rounded to TF32, so FP32 needs less room than in other models."""
    return 1e-3 if dtype == torch.float32 else self_check.tolerance(None, ElementType.of(FROM_TORCH[dtype]))


class Probe:
    """Three seeded sequences, with the logits that the model's own attention gives each."""

    def __init__(self, model: Any, vocabulary: int, context: int, device: torch.device) -> None:
        random = np.random.default_rng(0)
        lengths = [min(context, len(table) * PAGE_TOKENS - 5) for table in _TABLES]
        self._tokens: list[list[int]] = [random.integers(vocabulary, size=length).tolist() for length in lengths]
        with torch.inference_mode():
            alone = (model(input_ids=torch.tensor([each], device=device), use_cache=False) for each in self._tokens)
            logits = [output.logits[0] for output in alone]
        self.width: int = logits[0].shape[1]
        self._stride = -(-self.width // _MOST_COMPARED)
        self._logits = [each[:, :: self._stride].to("cpu", torch.float32, copy=True) for each in logits]
        self._tolerance = tolerance(model.dtype)

    def check(self, run: Callable[[Step], Tensor], pages: int) -> None:
        """On prompts, a mixed step, decodes and a lone decode, in the first `pages` of the pool. Raises `Mismatch`."""
        if pages < PAGES:
            self.check_decodes(run, 3, pages)
            self.check_decodes(run, 1, pages)
            return
        first, second, third = map(len, self._tokens)
        steps = [
            [(0, 0, first // 2), (1, 0, second - 2)],
            [(1, second - 2, second - 1), (2, 0, third - 2), (0, first // 2, first - 1)],
            [(2, third - 2, third - 1), (0, first - 1, first), (1, second - 1, second)],
            [(2, third - 1, third)],
        ]
        self._compare(run, steps, _TABLES)

    def check_decodes(self, run: Callable[[Step], Tensor], rows: int, pages: int) -> None:
        """On steps of this many decodes, in a pool of any size. Its rows are positions of one sequence."""
        table = list(range(min(pages, len(_TABLES[0]))))
        length = min(len(self._tokens[0]), len(table) * PAGE_TOKENS)
        ends = np.random.default_rng(rows).integers(1, length + 1, (2, rows)).tolist()
        self._compare(run, [[(0, 0, length)], *([(0, end - 1, end) for end in each] for each in ends)], [table])

    def _compare(
        self,
        run: Callable[[Step], Tensor],
        steps: Sequence[Sequence[tuple[int, int, int]]],
        tables: Sequence[Sequence[int]],
    ) -> None:
        got, due = [], []
        for spans in steps:
            pieces = [
                Piece(at, start, self._tokens[at][start:end], np.array(tables[at], np.int32).tobytes(), _GREEDY)
                for at, start, end in spans
            ]
            with torch.inference_mode():
                got.append(run(Step(pieces))[:, :: self._stride].to("cpu", torch.float32, copy=True))
            due += [self._logits[at][end - 1] for at, _, end in spans]
        self_check.compare("logits", [torch.cat(got).numpy()], [torch.stack(due).numpy()], self._tolerance)
