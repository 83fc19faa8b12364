"""Park and Miller's "minimal standard" generator, which C++ calls minstd_rand0.

Each state is the one before times a constant, modulo a prime. So any later state is one multiplication by a power of
that constant away, and a block of draws needs no chain of steps.
"""

import secrets

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats1, Ints1, Out, Single
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.run_context import checkpoint, stop_flag

_MODULUS = 2**31 - 1
_MULTIPLIER = 16807
_POSSIBLE_DRAWS = _MODULUS - 1
_BLOCK = 512
_POWERS = np.array([pow(_MULTIPLIER, steps + 1, _MODULUS) for steps in range(_BLOCK)], np.uint32)
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def seeded_state(seed: int) -> int:
    return seed % 2**64 % _MODULUS or 1


def fresh_state() -> int:
    return 1 + secrets.randbelow(_POSSIBLE_DRAWS)


def fill_floats(output: Array, state: int, lower: float, upper: float) -> None:
    def fill(first: int, last: int) -> None:
        start = state * pow(_MULTIPLIER, first, _MODULUS) % _MODULUS
        _floats(start, np.float32(lower), np.float32(upper), output[first:last])

    spread(len(output), 0.3, fill)


def fill_integers(output: Array, state: int, lowest: int, choices: int) -> None:
    """Discarded draws shift all later ones, so this takes one thread."""
    fill = _integers if choices <= _POSSIBLE_DRAWS else _integers_from_two_draws
    fill(state, lowest, choices, output, stop_flag())
    checkpoint()


@kernel
def _floats(state: int, lower: Single, upper: Single, output: Out[Floats1]) -> None:
    for start in range(0, len(output), _BLOCK):
        block = output[start : start + _BLOCK]
        for step in range(len(block)):
            unit = np.float32(_draw(state, step)) * np.float32(2**-31)
            block[step] = (unit if unit < _BELOW_ONE else _BELOW_ONE) * (upper - lower) + lower
        state = _draw(state, _BLOCK - 1) + 1


@kernel
def _integers(state: int, lowest: int, choices: int, output: Out[Ints1], stop: Bytes1) -> None:
    share = _draws_per_choice(choices)
    limit, reciprocal = np.int32(share * choices), 1 / share
    filled = 0
    while filled < len(output) and not stopped(stop):
        block = output[filled : filled + _BLOCK]
        kept = np.int32(0)
        for step in range(len(block)):
            block[step] = _draw(state, step)
            kept = np.int32(kept + (block[step] < limit))
        state = block[-1] + 1
        if kept < len(block):
            _keep_below(block, limit)
        for step in range(kept):
            # The half keeps the product clear of whole numbers, so that its rounding cannot change the quotient.
            block[step] = lowest + np.int32((block[step] + 0.5) * reciprocal)
        filled += int(kept)


@kernel
def _integers_from_two_draws(state: int, lowest: int, choices: int, output: Out[Ints1], stop: Bytes1) -> None:
    spans = (choices - 1) // _POSSIBLE_DRAWS + 1
    share = _draws_per_choice(spans)
    filled = 0
    while filled < len(output) and not stopped(stop):
        first, second = _draw(state, 0), _draw(state, 1)
        if first >= share * spans:
            state = first + 1
            continue
        state = second + 1
        choice = (int(first >= share) + int(first >= 2 * share)) * _POSSIBLE_DRAWS + second
        output[filled] = lowest + choice
        filled += choice < choices


@routine
def _draw(state: int, skipped: int) -> int:
    """The draw that follows this state after skipping a few. Each is its own state less 1."""
    product = np.uint64(np.uint32(state)) * np.uint64(_POWERS[skipped])
    # 2**31 leaves 1 modulo the modulus, so the high bits are simply added to the low ones.
    folded = np.uint32((product & np.uint64(_MODULUS)) + (product >> np.uint64(31)))
    return int(np.int32(min(folded, np.uint32(folded - _MODULUS)) - 1))


@routine
def _draws_per_choice(choices: int) -> int:
    return max((_POSSIBLE_DRAWS - 1) // choices, 1)


@routine
def _keep_below(draws: Ints1, limit: np.int32) -> None:
    kept = 0
    for step in range(len(draws)):
        draw = draws[step]
        draws[np.uint64(kept)] = draw
        kept += draw < limit
