"""Predicts a target's device time from its earlier batches: a fixed part, and a part that grows with the input."""

import math
import operator
from collections.abc import Hashable

from msgspec import Struct

# Long enough that a target's first job is never mistaken for a tiny one. Large inputs at least have to be copied.
_UNKNOWN_SECONDS = 0.01
_UNKNOWN_BYTES_A_SECOND = 1e9
# Every batch costs something, even one with empty inputs.
_OVERHEAD_BYTES = 16
_OWN_LEVELS_KEPT = 4096
# A measurement that is this many batches old no longer keeps its size from being tried.
_STALE_BATCHES = 128
_MUCH_CHEAPER = 1.25
# Beside a batch that is shorter than this, fitting the model anew is dear, so only one in so many has it done.
_CHEAP_SECONDS, _REFIT_BATCHES = 0.0005, 16
# Libraries plan each new shape. cuDNN takes 60 to 250 ms, and less than the floor here is noise.
_LONGEST_WARM_UP_SECONDS = 0.3
_SHORTEST_WARM_UP_SECONDS = 0.005
# A batch shorter than this may be all overhead, so it is no evidence that a larger one takes longer.
_TELLING_SECONDS = 0.025

_seconds, _size = operator.attrgetter("seconds"), operator.attrgetter("size")


class _Sample(Struct, gc=False):
    size: int
    seconds: float


class _Level(Struct, gc=False):
    """The batches of sizes within one power of two. The faster of the last two counts, as one may be disturbed."""

    best: _Sample
    last: _Sample
    measured_at: float  # in batches; -inf while its only sample is a shape's first run
    confirmed: _Sample | None = None  # `best`, as of the last batch that was neither the level's first nor its shape's


class CostModel:
    """One target's cost, by bytes of input. Those stand for rows or tokens, and also serve ops, which have neither.

    Each power of two has its own rate beside the fixed part, as an op's time need not be linear in its size.
    """

    def __init__(self) -> None:
        self.fixed_seconds = 0.0
        self._levels: dict[int, _Level] = {}
        self._own_levels: dict[tuple[Hashable, int], _Level] = {}
        self._batches = 0
        self._size_limit = math.inf
        self._size_limit_ends = 0  # in batches
        self._least_in_batches: dict[tuple[int, int], float] = {}  # since the last fit

    @property
    def known(self) -> bool:
        return bool(self._levels)

    @property
    def size_limit(self) -> float:
        """The most bytes for a batch of several, while larger ones have lately been refused memory."""
        return self._size_limit if self._batches < self._size_limit_ends else math.inf

    def limit_size(self, size: float) -> None:
        self._size_limit, self._size_limit_ends = size, self._batches + _STALE_BATCHES

    def predict(self, size: int, principal: Hashable = None) -> float:
        """A principal's own runs come first, because the values that it sends can matter as much as their size."""
        size += _OVERHEAD_BYTES
        magnitude = size.bit_length()
        level = self._own_levels.get((principal, magnitude)) or self._levels.get(magnitude)
        if level is None:
            if not self._levels:
                return _UNKNOWN_SECONDS + size / _UNKNOWN_BYTES_A_SECOND
            level = self._levels[min(self._levels, key=lambda known: abs(known - magnitude))]
        return self._scale(level.best, size)

    def least_alone(self, size: int, principal: Hashable) -> float:
        """A low estimate for a job that runs alone and whole. It is 0 until the principal has run two of this size."""
        size += _OVERHEAD_BYTES
        level = self._own_levels.get((principal, size.bit_length()))
        if level is None or (sample := level.confirmed) is None:
            return 0.0
        return sample.seconds * min(1.0, size / sample.size)

    def least_in_batches(self, size: int, batch_size: int) -> float:
        """A low estimate of a job's part in batches or chunks of up to `batch_size` bytes. It is 0 without evidence."""
        if (seconds := self._least_in_batches.get((size, batch_size))) is None:
            if len(self._least_in_batches) >= _OWN_LEVELS_KEPT:
                self._least_in_batches.clear()
            seconds = self._least_in_batches[size, batch_size] = self._least_part(size, batch_size)
        return seconds

    def warm_up_in(self, size: int, seconds: float, principal: Hashable = None) -> float:
        """The part of a shape's first run that is put down to warm-up. None can be told before any batch has run."""
        predicted = self.predict(size, principal)
        if not self.known or seconds < 1.5 * predicted + _SHORTEST_WARM_UP_SECONDS:
            return 0.0
        return min(seconds - predicted, _LONGEST_WARM_UP_SECONDS)

    def learn(self, size: int, seconds: float, principal: Hashable = None, first_run: bool = False) -> None:
        """`principal` is given when the batch was all its own. A shape's `first_run` is only a guess at its cost."""
        sample = _Sample(size + _OVERHEAD_BYTES, seconds)
        magnitude = sample.size.bit_length()
        self._batches += 1
        self._levels[magnitude] = self._with(self._levels.get(magnitude), sample, first_run)
        if principal is not None:
            if len(self._own_levels) >= _OWN_LEVELS_KEPT:
                self._own_levels.clear()
            key = principal, magnitude
            self._own_levels[key] = self._with(self._own_levels.get(key), sample, first_run)
        if seconds < _CHEAP_SECONDS and self._batches > _REFIT_BATCHES and self._batches % _REFIT_BATCHES:
            return
        self._least_in_batches.clear()
        if len(self._levels) > 1:
            fixed = _fixed_part([level.best for level in self._levels.values() if level.measured_at >= 0])
            self.fixed_seconds = self.fixed_seconds if fixed is None else fixed

    def distrust(self, size: int, seconds: float, principal: Hashable) -> None:
        """Expect at least this long of the principal's runs of this size, until one of them shows otherwise."""
        sample = _Sample(size + _OVERHEAD_BYTES, seconds)
        self._own_levels[principal, sample.size.bit_length()] = _Level(sample, sample, self._batches)

    def forget_own(self, size: int, principal: Hashable) -> None:
        """Predict the principal's runs of this size from everyone's again."""
        self._own_levels.pop((principal, (size + _OVERHEAD_BYTES).bit_length()), None)

    def is_untried(self, size: int) -> bool:
        """Whether batches of about this size lack a recent measurement, so that no prediction should rule them out."""
        level = self._levels.get((size + _OVERHEAD_BYTES).bit_length())
        return level is None or self._batches - level.measured_at > _STALE_BATCHES

    def has_run(self, size: int) -> bool:
        return (size + _OVERHEAD_BYTES).bit_length() in self._levels

    def has_run_at_least(self, size: int) -> bool:
        """Whether a prediction for this size rests on more than smaller batches."""
        return max(self._levels, default=0) >= (size + _OVERHEAD_BYTES).bit_length()

    def gains_from_doubling(self, size: int) -> bool:
        """Whether larger batches have been much cheaper by the byte."""
        magnitude = (size + _OVERHEAD_BYTES).bit_length()
        if magnitude not in self._levels:
            return False
        rates = {known: level.best.seconds / level.best.size for known, level in self._levels.items()}
        larger = min((rate for known, rate in rates.items() if known > magnitude), default=math.inf)
        return _MUCH_CHEAPER * larger < rates[magnitude]

    def _least_part(self, size: int, batch_size: int) -> float:
        most = 2 * (max(size, batch_size) + _OVERHEAD_BYTES)
        samples = [level.confirmed for level in self._levels.values() if level.confirmed is not None]
        if not (fitting := [sample for sample in samples if sample.size < most]):
            return 0.0
        largest = max(fitting, key=_size)
        # Warm-up in a smaller batch only raises the fixed part. Until two sizes have run, that may be all of the time.
        smaller = [level.best for level in self._levels.values() if level.best.size < largest.size]
        if (fixed := _fixed_part([largest, *smaller])) is None:
            fixed = largest.seconds
        ratio = size / largest.size if largest.seconds >= _TELLING_SECONDS else min(1.0, size / largest.size)
        return fixed * min(1.0, size / batch_size) + (largest.seconds - fixed) * ratio

    def _scale(self, sample: _Sample, size: int) -> float:
        """Beyond twice the sample's size all of its time grows, since a fixed part can hide any rate."""
        ratio, growing = size / sample.size, max(0.0, sample.seconds - self.fixed_seconds)
        return sample.seconds + growing * (ratio - 1) if ratio <= 2 else (sample.seconds + growing) * ratio / 2

    def _with(self, level: _Level | None, sample: _Sample, first_run: bool) -> _Level:
        if level is None:
            return _Level(sample, sample, -math.inf if first_run else self._batches)
        best = level.last if self._scale(level.last, sample.size) < sample.seconds else sample
        return _Level(best, sample, self._batches, level.confirmed if first_run else best)


def _fixed_part(samples: list[_Sample]) -> float | None:
    """Where the line through the smallest and the largest batches meets a size of 0, but within every batch.

    None if their sizes are too close to tell.
    """
    if len(samples) < 2:
        return None
    small, large = min(samples, key=_size), max(samples, key=_size)
    if large.size < 1.5 * small.size:
        return None
    rate = (large.seconds - small.seconds) / (large.size - small.size)
    return max(0.0, min(small.seconds - rate * small.size, *map(_seconds, samples)))
