"""Predicts device time from a target's earlier runs of about the same size."""

from collections.abc import Hashable

from tensorpier_server.spec.jobs import Target

# Long enough that a target's first job is never mistaken for a tiny one.
_UNKNOWN_SECONDS = 0.01
# Every run costs something, even one with empty inputs.
_OVERHEAD_BYTES = 16
_OWN_RATES_KEPT = 4096
_MUCH_CHEAPER = 1.25


def predict(target: Target, size: int, principal: Hashable = None) -> float:
    """A principal's own runs come first, because the values that it sends can matter as much as their size.

    The faster of the last two runs sets the rate, so that one cold or disturbed run misleads nobody.
    """
    size += _OVERHEAD_BYTES
    magnitude = size.bit_length()
    rates = target.own_rates.get((principal, magnitude)) or target.rates.get(magnitude)
    if rates is None:
        if not target.rates:
            return _UNKNOWN_SECONDS
        rates = target.rates[min(target.rates, key=lambda known: abs(known - magnitude))]
    return min(rates) * size


def learn(target: Target, size: int, seconds: float, principal: Hashable = None) -> None:
    """`principal` is given when the run was all its own."""
    size += _OVERHEAD_BYTES
    magnitude, rate = size.bit_length(), seconds / size
    target.rates[magnitude] = (*target.rates.get(magnitude, ())[-1:], rate)
    if principal is not None:
        if len(target.own_rates) >= _OWN_RATES_KEPT:
            target.own_rates.clear()
        target.own_rates[principal, magnitude] = (*target.own_rates.get((principal, magnitude), ())[-1:], rate)


def distrust(target: Target, size: int, seconds: float, principal: Hashable) -> None:
    """Expect at least this long of the principal's runs of this size, until one of them shows otherwise."""
    size += _OVERHEAD_BYTES
    target.own_rates[principal, size.bit_length()] = (seconds / size,)


def gains_from_doubling(target: Target, size: int) -> bool:
    """Whether larger runs have been much cheaper by the byte, as with a fixed cost, or the next size is untried."""
    magnitude = (size + _OVERHEAD_BYTES).bit_length()
    if magnitude not in target.rates:
        return False
    larger = [min(rates) for known, rates in target.rates.items() if known > magnitude]
    return magnitude + 1 not in target.rates or _MUCH_CHEAPER * min(larger) < min(target.rates[magnitude])
