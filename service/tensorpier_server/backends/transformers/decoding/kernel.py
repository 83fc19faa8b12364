"""Paged attention as one kernel in the Triton language. It runs on CUDA, or on a CPU under TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorpier_server.backends.transformers.decoding.attention import Scoring
from tensorpier_server.spec.text import PAGE_TOKENS

_SMALLEST_BLOCK = 16  # of a product
_NO_WINDOW = 2**30


# The compiler evaluates annotations, and knows only its own.
@triton.jit(do_not_specialize=["window"])  # type: ignore[untyped-decorator]
def attend_tile(  # type: ignore[no-untyped-def]
    queries,
    keys,
    values,
    results,
    layout,
    sinks,
    scale,
    softcap,
    window,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    """A program's rows are a tile's tokens times the heads that share one head of keys. Its softmax is online."""
    tile, key_head = layout + 4 * tl.program_id(0), tl.program_id(1)
    table, first = layout + tl.load(tile), tl.load(tile + 1)
    count, start = tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)
    rows, key_lanes, value_lanes = tl.arange(0, ROWS), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    token, head = rows // (HEADS // KEY_HEADS), key_head * (HEADS // KEY_HEADS) + rows % (HEADS // KEY_HEADS)
    real, place, asking = (token < count)[:, None], ((first + token) * HEADS + head)[:, None], (start + token)[:, None]
    in_key, in_value = (key_lanes < KEY_WIDTH)[None, :], (value_lanes < VALUE_WIDTH)[None, :]
    query = tl.load(queries + place * KEY_WIDTH + key_lanes[None, :], mask=real & in_key, other=0.0)

    if HAS_SINKS:
        peak, total = tl.load(sinks + head).to(tl.float32), tl.full([ROWS], 1.0, tl.float32)
    else:
        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
    for block in range(tl.maximum(start - window + 1, 0), start + count, COLUMNS):
        held = block + tl.arange(0, COLUMNS)
        written = held < start + count
        page = tl.load(table + held // PAGE, mask=written, other=0)
        slot = ((page * PAGE + held % PAGE) * KEY_HEADS + key_head)[:, None]
        key = tl.load(keys + slot * KEY_WIDTH + key_lanes[None, :], mask=written[:, None] & in_key, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if HAS_SOFTCAP:  # the language has no tanh
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        scores = tl.where((held[None, :] <= asking) & (held[None, :] > asking - window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value = tl.load(values + slot * VALUE_WIDTH + value_lanes[None, :], mask=written[:, None] & in_value, other=0.0)
        result = result * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
    result = result / tl.maximum(total, 1e-30)[:, None]
    tl.store(
        results + place * VALUE_WIDTH + value_lanes[None, :], result.to(results.dtype.element_ty), mask=real & in_value
    )


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, layout: Tensor, tiles: int, tile_tokens: int
) -> Tensor:
    results = queries.new_empty(*queries.shape[:2], values.shape[2])
    sinks = queries if scoring.sinks is None else scoring.sinks
    numbers = float(scoring.scale), float(scoring.softcap), min(scoring.window or _NO_WINDOW, _NO_WINDOW)
    with torch.cuda.device(queries.get_device()):  # -1 for the CPU, which changes nothing
        attend_tile[tiles, keys.shape[1]](
            queries.contiguous(), keys, values, results, layout, sinks, *numbers,
            **constants(queries, values, scoring, tile_tokens),
        )  # fmt: skip
    return results


def constants(queries: Tensor, values: Tensor, scoring: Scoring, tile_tokens: int) -> dict[str, int]:
    """What the kernel is compiled for."""
    (_, heads, key_width), (_, key_heads, value_width) = queries.shape, values.shape
    rows, key_block, value_block = map(_block, (tile_tokens * heads // key_heads, key_width, value_width))
    row_bytes = max(key_block, value_block) * values.itemsize
    return {
        "HEADS": heads,
        "KEY_HEADS": key_heads,
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": value_width,
        "PAGE": PAGE_TOKENS,
        "HAS_SINKS": scoring.sinks is not None,
        "HAS_SOFTCAP": bool(scoring.softcap),
        "ROWS": rows,
        # Several blocks of keys and values are in shared memory at once. FP32's products are in registers.
        "COLUMNS": max(_SMALLEST_BLOCK, min(64, 16384 // row_bytes)) if values.itemsize == 2 else _SMALLEST_BLOCK,
        "KEY_BLOCK": key_block,
        "VALUE_BLOCK": value_block,
        "num_warps": 8 if rows * row_bytes > 16384 else 4,  # with fewer, registers spill
    }


def _block(size: int) -> int:
    return max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())
