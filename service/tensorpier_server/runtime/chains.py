"""Runs consecutive ops of a computation in one visit to the worker, until its turn is over."""

import pickle
import time
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.derived import Derived
from tensorpier_server.devices.backend import Stream
from tensorpier_server.op_targets.runners import OpRunner
from tensorpier_server.runtime.resident import outline
from tensorpier_server.runtime.runners import Runners
from tensorpier_server.targets import Allocate, DeviceTensors, Scope, result_too_large, size_of

CHAIN = "chain"
# The name of the result that says how many links ran. No value has this name.
PROGRESS = ""
# No link starts later than this into a run, so that the queue can choose again.
TURN_SECONDS = 0.005
_LINKS_KEPT = 512


class Link(NamedTuple):
    """One op. Its inputs and outputs are the names of values."""

    step: str
    key: str
    params: object
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    changed: tuple[int, ...]  # the positions of the inputs that it writes to
    spent: tuple[str, ...]  # the values that nothing needs after it
    returned: bool  # all that it makes goes to the server


class Chain(NamedTuple):
    """A job's params."""

    links: tuple[bytes, ...]  # pickled once, as that takes about as long as a small op
    in_place: frozenset[str]  # the caller's resident tensors; a change to any other value is lost


_link = lru_cache(_LINKS_KEPT)(pickle.loads)


class ChainRunner:
    """Returns the values that it has made and that are not yet spent, and `PROGRESS`."""

    on_device = True

    def __init__(self, runners: Runners, stream: Stream, lend: Allocate, max_result_bytes: int) -> None:
        self._runners = runners
        self._stream = stream
        self._lend = lend
        self._max_result_bytes = max_result_bytes

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Chain, scope: Scope) -> DeviceTensors:
        turn_ends, done = time.perf_counter() + TURN_SECONDS, 0
        made: DeviceTensors = {}
        for pickled in params.links:
            link: Link = _link(pickled)
            given = [made[name] if name in made else inputs[name] for name in link.inputs]
            for position in link.changed:
                if link.inputs[position] not in params.in_place:
                    given[position] = self._stream.copy(given[position])
            try:
                made |= self._run_link(link, given, scope)
            except OdlaError as error:
                raise type(error)(error.cause, f"step {link.step!r}: {error}") from None
            for name in link.spent:
                made.pop(name, None)
            done += 1
            self._stream.finish()  # or a device would be given every link at once
            if time.perf_counter() > turn_ends:
                break
        return made | {PROGRESS: np.array(done)}

    def trim(self) -> None:
        """It keeps nothing."""

    def _run_link(self, link: Link, given: list[Any], scope: Scope) -> DeviceTensors:
        runner = self._runners.find(link.key)
        assert isinstance(runner, OpRunner)
        if runner.on_device:  # these rely on the checks that the server makes of a single op
            outlines = [outline(tuple(tensor.shape), self._stream.dtype_of(tensor)) for tensor in given]
            if (size := runner.op.check(outlines, link.params)) > self._max_result_bytes:
                raise result_too_large(str(size), self._max_result_bytes)
        whole = scope.derived
        derived = _derived_for(link, whole) if whole.known else whole  # without resident inputs, it keeps nothing
        allocate = self._lend if link.returned else self._runners.kept_memory.allocate
        by_position = {str(position): tensor for position, tensor in enumerate(given)}
        results = runner.run(by_position, link.outputs, link.params, Scope(scope.interrupt, allocate, derived))
        if derived is not whole:
            whole.added |= {(link.inputs[int(at)], form): made for (at, form), made in derived.added.items()}
            whole.room = derived.room
        self._runners.ran(link.key)
        if (size := size_of(results)) > self._max_result_bytes:
            raise result_too_large(str(size), self._max_result_bytes)
        return results


def _derived_for(link: Link, whole: Derived) -> Derived:
    """An op knows its inputs by position."""
    known = {
        str(position): {**whole.known[name], **{form: made for (of, form), made in whole.added.items() if of == name}}
        for position, name in enumerate(link.inputs)
        if name in whole.known
    }
    return Derived(known, whole.room)
