"""Runs long work on the event loop in short pieces, so that other requests are served in between."""

import time
from collections.abc import Iterable
from typing import TypeVar

from tensorpier_server.tenants.turns import next_turn

_Item = TypeVar("_Item")

_PIECE_SECONDS = 0.0005


async def collect(items: Iterable[_Item | None]) -> list[_Item]:
    """Consume a lazy iterable, pausing for the caller's next turn whenever a piece of time is used up.

    An item of None is only a place to pause, and is left out. Other tasks run between items, so a generator must
    iterate over a copy of any collection that they can change.
    """
    collected, pause_at = [], time.perf_counter() + _PIECE_SECONDS
    for item in items:
        if item is not None:
            collected.append(item)
        if time.perf_counter() > pause_at:
            await next_turn()
            pause_at = time.perf_counter() + _PIECE_SECONDS
    return collected
