"""The tokens that a sequence's grammar allows next, from llguidance."""

import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tensorpier_server.spec.text import Piece

MOST_MATCHERS = 512
# llguidance's limits bound one call. A grammar that stays just under them would slow every step of its sequence, so
# a sequence also has an allowance of processor time, which each of its tokens tops up.
MOST_SECONDS = 0.5
SECONDS_A_TOKEN = 0.005
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Progress:
    matcher: LLMatcher
    consumed: bytes  # INT32
    allowance: float


class Grammars:
    """One model's matchers, by sequence. Any of them can be made again from its sequence's history."""

    def __init__(self, tokenizer: str, width: int, end_tokens: frozenset[int], label: str) -> None:
        """`width` is that of the logits."""
        self._progress: OrderedDict[int, _Progress] = OrderedDict()
        self._tokenizer: LLTokenizer | None = None
        ends = sorted(token for token in end_tokens if token < width)
        try:
            if not ends:
                raise ValueError("it has no end token")
            self._tokenizer = LLTokenizer(tokenizer, eos_token=ends)
            if self._tokenizer.vocab_size < width:
                self._tokenizer = LLTokenizer(tokenizer, n_vocab=width, eos_token=ends)
        except ValueError as failure:
            self._tokenizer = None
            log.warning("%s cannot follow a response_format: %s", label, failure)
        self._bytes = -(-width // 8)
        self._only_ends = np.packbits(np.isin(np.arange(width), ends), bitorder="little").tobytes()

    def allowed(self, pieces: Sequence[Piece]) -> dict[int, bytes | None]:
        """A bit for each token, by the index of each piece that has a grammar. None where that has failed."""
        # Shared within a step only, as by a request's choices. A lasting cache would show other tenants' schemas.
        compiled: dict[str, LLMatcher | None] = {}
        return {
            row: self._next(piece, piece.sampling.grammar, compiled)
            for row, piece in enumerate(pieces)
            if piece.sampling is not None and piece.sampling.grammar
        }

    def _next(self, piece: Piece, grammar: str, compiled: dict[str, LLMatcher | None]) -> bytes | None:
        if self._tokenizer is None:
            return None
        began, generated = time.thread_time(), piece.history[4 * piece.prompt_length :]
        progress = self._progress.pop(piece.sequence, None)
        if progress is None or not generated.startswith(progress.consumed):
            if grammar not in compiled:
                compiled[grammar] = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
            if (fresh := compiled[grammar]) is None:
                return None
            progress = _Progress(fresh.deep_copy(), b"", MOST_SECONDS)
        matcher, deadline = progress.matcher, began + progress.allowance
        for token in np.frombuffer(generated, np.int32, offset=len(progress.consumed)).tolist():
            if matcher.is_stopped() or time.thread_time() > deadline:
                break
            matcher.consume_token(token)
            deadline += SECONDS_A_TOKEN
        bits = b"" if matcher.is_stopped() or time.thread_time() > deadline else matcher.compute_bitmask()
        left = deadline - time.thread_time()
        if matcher.is_error() or left < 0:
            if not generated:
                compiled[grammar] = None
            return None
        self._progress[piece.sequence] = _Progress(matcher, generated, min(left, MOST_SECONDS))
        if len(self._progress) > MOST_MATCHERS:
            self._progress.popitem(last=False)
        return self._only_ends if matcher.is_stopped() else bits[: self._bytes]
