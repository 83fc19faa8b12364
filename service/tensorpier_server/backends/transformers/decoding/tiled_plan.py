"""A step in the form that the attention kernel reads: one array, so one copy to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tensorpier_server.backends.transformers.decoding import kernel
from tensorpier_server.backends.transformers.decoding.attention import Layer, Scoring
from tensorpier_server.backends.transformers.decoding.step import Integers, Step, spread, upload
from tensorpier_server.spec.text import PAGE_TOKENS

# A tile of a prompt has as many tokens as keep its queries within both.
_TILE_ROWS, _TILE_BYTES = 128, 32768
_TILE_FIELDS, _TOKEN_FIELDS = 4, 3


class TiledPlan:
    """Views of a layout. A tile is some consecutive tokens of one piece, and at most `tile_tokens`."""

    def __init__(self, layout: Tensor, tiles: int, tokens: int, tile_tokens: int) -> None:
        fields = layout[_TILE_FIELDS * tiles : _header(tiles, tokens)]
        self.tokens, self.positions, self.slots = fields.view(_TOKEN_FIELDS, tokens)
        self._tiling = layout, tiles, tile_tokens

    @classmethod
    def of(cls, step: Step, device: torch.device, prompt_tile_tokens: int) -> "TiledPlan":
        tile_tokens = 1 if step.only_decodes else prompt_tile_tokens
        layout, tiles = lay_out(step, tile_tokens)
        return cls(upload(layout, device), tiles, len(step.tokens), tile_tokens)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        return kernel.attend(queries, keys, values, scoring, *self._tiling)


def prompt_tile_tokens(layers: Sequence[Layer]) -> int:
    def fitting(layer: Layer) -> int:
        rows = min(_TILE_ROWS, _TILE_BYTES // (layer.key_width * layer.dtype.itemsize))
        return (1 << rows.bit_length() - 1) * layer.key_heads // layer.heads

    return max(1, min(map(fitting, layers)))


def lay_out(step: Step, tile_tokens: int, padding: int = 0, spare_page: int = 0) -> tuple[Integers, int]:
    """The layout, and its count of tiles. Each token of `padding` is a sequence of its own, on the spare page.

    First come the tiles, each with its page table's offset, its first token, its count and its position. Then come
    all tokens, their positions and their slots, and last the page tables.
    """
    pieces, within = spread(-(-step.counts // tile_tokens))
    skipped, real_tiles, real_tokens = within * tile_tokens, len(pieces), len(step.tokens)
    header = _header(real_tiles + padding, real_tokens + padding)
    layout = np.zeros(header + 1 + len(step.tables), np.int64)
    layout[header], layout[header + 1 :] = spare_page, step.tables

    tiles = layout[: _TILE_FIELDS * (real_tiles + padding)].reshape(-1, _TILE_FIELDS)
    tiles[:real_tiles].T[:] = (
        header + 1 + step.table_starts[pieces],
        step.firsts[pieces] + skipped,
        np.minimum(step.counts[pieces] - skipped, tile_tokens),
        step.starts[pieces] + skipped,
    )
    tiles[real_tiles:] = header, 0, 1, 0
    tiles[real_tiles:, 1] = real_tokens + np.arange(padding)
    fields = layout[tiles.size : header].reshape(_TOKEN_FIELDS, -1)
    fields[:, :real_tokens] = step.tokens, step.positions, step.slots
    fields[2, real_tokens:] = spare_page * PAGE_TOKENS
    return layout, len(tiles)


def decodes_size(rows: int, table_pages: int) -> int:
    """The elements of a layout of this many decodes, with page tables of this length."""
    return _header(rows, rows) + 1 + rows * table_pages


def _header(tiles: int, tokens: int) -> int:
    return _TILE_FIELDS * tiles + _TOKEN_FIELDS * tokens
