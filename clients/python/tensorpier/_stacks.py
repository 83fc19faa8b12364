"""Joins a map's small calls of one shape into a single request, along their rows.

This is done only where the server says that it would batch them anyway, and running them is the least of their cost.
"""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from tensorpier._results import Outputs
from tensorpier._work import Work
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import byte_size

# A stack stays small and brief, so that its members lose nothing by sharing a deadline and a turn.
_STACK_BYTES = 128 * 1024
_STACK_SECONDS = 0.005
_FORMS_REMEMBERED = 1024

# None asks for the call to be made alone.
Reply: TypeAlias = Outputs[Any] | OdlaError | None


class _HasWork(Protocol):
    work: Work


ItemT = TypeVar("ItemT", bound=_HasWork)


class Stack(NamedTuple, Generic[ItemT]):
    """One or more items that travel as one request."""

    items: list[ItemT]
    form: Hashable

    def work(self) -> Work:
        first = self.items[0].work
        if len(self.items) == 1:
            return first
        columns = zip(*[item.work.inputs for item in self.items], strict=True)
        inputs = [(column[0][0], np.concatenate([array for _, array in column])) for column in columns]
        return first._replace(inputs=inputs, size=first.size * len(self.items), stacked=len(self.items))


class Stacker(Generic[ItemT]):
    """Makes the stacks of one map, whose calls differ only in their inputs, and hands each item its part of a reply."""

    def __init__(
        self, answered: Callable[[ItemT, Reply], None], unstacked: Callable[[list[ItemT], list[Outputs[Any]]], None]
    ) -> None:
        self._answered = answered
        self._unstacked = unstacked
        self._most: dict[Hashable, int] = {}  # by form

    def may_stack(self, work: Work) -> bool:
        return bool(self._most) and self._most.get(_form_of(work), 1) > 1

    def take(self, unsent: deque[ItemT]) -> Stack[ItemT]:
        """The first item, and those after it that may join it."""
        items = [unsent.popleft()]
        form = _form_of(items[0].work)
        most = self._most.get(form, 1)
        while len(items) < most and unsent and _form_of(unsent[0].work) == form:
            items.append(unsent.popleft())
        return Stack(items, form)

    def deliver(self, stack: Stack[ItemT], reply: Reply) -> None:
        items = stack.items
        if isinstance(reply, Outputs):
            self._learn(stack, reply)
        else:
            self._most.pop(stack.form, None)
        if len(items) == 1:
            self._answered(items[0], reply)
        elif isinstance(reply, Outputs) and (results := _unstack(reply, items)):
            self._unstacked(items, results)
        else:  # they try alone, so that only the one at fault fails
            for item in items:
                self._answered(item, reply if isinstance(reply, OdlaError) and reply.retryable else None)

    def learn(self, item: ItemT, outputs: Outputs[Any]) -> None:
        """From an item that went alone."""
        if outputs._stackable > 1:
            self._learn(Stack([item], _form_of(item.work)), outputs)

    def _learn(self, stack: Stack[ItemT], outputs: Outputs[Any]) -> None:
        items, form = stack
        if form is None or outputs._stackable < 2:
            self._most.pop(form, None)
            return
        if len(self._most) >= _FORMS_REMEMBERED:
            self._most.clear()
        size = max(items[0].work.size, sum(map(byte_size, outputs.values())) // len(items), 1)
        seconds = max(outputs.device_seconds / len(items), 1e-9)
        self._most[form] = min(outputs._stackable, _STACK_BYTES // size, int(_STACK_SECONDS / seconds))


def _form_of(work: Work) -> Hashable:
    """The names, types and shapes of a call's inputs, or None if it cannot be stacked."""
    if work.kind != "infer" or work.keep:
        return None
    form = []
    for name, given in work.inputs:
        if isinstance(given, str) or given.dtype.hasobject:
            return None
        form.append((name, given.dtype, given.shape))
    return tuple(form)


def _unstack(outcome: Outputs[Any], items: list[ItemT]) -> list[Outputs[Any]]:
    """Split a stack's outputs into each item's rows. Empty if they do not divide so."""
    count, rows = len(items), len(items[0].work.inputs[0][1])
    if not outcome or any(array.shape[:1] != (rows * count,) for array in outcome.values()):
        return []
    results: list[Outputs[Any]] = [Outputs() for _ in items]
    for name, array in outcome.items():
        for own, part in zip(results, array.reshape(count, rows, *array.shape[1:]), strict=True):
            own[name] = part.copy()
    queue_seconds, device_seconds = outcome.queue_seconds, outcome.device_seconds / count
    for own in results:
        own.queue_seconds, own.device_seconds, own.request_id = queue_seconds, device_seconds, outcome.request_id
    return results
