"""Work of several steps, written once for both clients.

A plan is a generator. It yields each step and gets back its answer, or has its failure raised at the yield.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias

from tensorpier._calls import Answer, Call
from tensorpier._retries import Attempts


class Send(NamedTuple):
    call: Call[Any]
    attempts: Attempts


# A function stands for disk work, which must not hold up an event loop.
Step: TypeAlias = Send | Callable[[], Any]
Plan: TypeAlias = Generator[Step, Any, Answer]
