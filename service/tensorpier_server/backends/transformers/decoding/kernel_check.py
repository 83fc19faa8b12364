"""The self-check of the attention kernel, on contexts and windows that a model's short probe does not reach."""

from collections.abc import Callable

import numpy as np
import torch

from tensorpier_server.backends import self_check
from tensorpier_server.backends.transformers.decoding.attention import Layer, Plan, Scoring
from tensorpier_server.backends.transformers.decoding.plain_plan import PlainPlan
from tensorpier_server.backends.transformers.decoding.probe import tolerance
from tensorpier_server.backends.transformers.decoding.step import Step
from tensorpier_server.spec.text import PAGE_TOKENS, Piece

_TABLE_PAGES = 13
_WINDOW = 70
# Each piece's position and count.
_STEPS = ([(200, 1), (0, 1), (63, 1), (64, 1)], [(150, 1), (0, 5), (59, 140), (16, 1)])


def check(new_plan: Callable[[Step, torch.device], Plan], layer: Layer, device: torch.device) -> float:
    """Compares it with the plain form, on shuffled pages whose unwritten slots hold NaN. Raises `Mismatch`."""
    random = np.random.default_rng(0)

    def drawn(*shape: int) -> torch.Tensor:
        return torch.from_numpy(random.standard_normal(shape, np.float32)).to(device, layer.dtype)

    sinks = None if layer.scoring.sinks is None else 3 * drawn(layer.heads)
    scoring = Scoring(2 * layer.key_width**-0.5, layer.scoring.window and _WINDOW, layer.scoring.softcap and 3.0, sinks)
    results: dict[object, list[np.ndarray]] = {new_plan: [], PlainPlan: []}
    for spans in _STEPS:
        tables = random.permutation(len(spans) * _TABLE_PAGES).astype(np.int32).reshape(len(spans), -1)
        pieces = [Piece(0, at, [0] * n, table.tobytes()) for (at, n), table in zip(spans, tables, strict=True)]
        whole = Step([Piece(0, 0, [0] * (piece.position + len(piece.tokens)), piece.pages) for piece in pieces])
        step, written, pool = Step(pieces), torch.from_numpy(whole.slots).to(device), []
        for width in (layer.key_width, layer.value_width):
            unwritten = torch.full((tables.size * PAGE_TOKENS, layer.key_heads, width), torch.nan, dtype=layer.dtype)
            pool.append(unwritten.to(device).index_copy_(0, written, drawn(len(written), layer.key_heads, width)))
        queries = drawn(len(step.tokens), layer.heads, layer.key_width)
        for form in (new_plan, PlainPlan):
            results[form].append(form(step, device).attend(queries, pool[0], pool[1], scoring).float().cpu().numpy())
    pairs = zip(results[new_plan], results[PlainPlan], strict=True)
    return max(self_check.compare("attention", [got], [due], tolerance(layer.dtype)) for got, due in pairs)
