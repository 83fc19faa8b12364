"""Runs consecutive ops of a computation in one visit to the worker, until its turn is over."""

import pickle
import time
from functools import lru_cache
from typing import Any

import numpy as np

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.devices.driver import Stream
from tensorpier_server.spec.op_jobs import PROGRESS, TURN_SECONDS, SegmentOp, SegmentParams
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import Allocate, DeviceTensors, meta_tensor, result_too_large, size_of
from tensorpier_server.worker.op_runners import OpRunner
from tensorpier_server.worker.runners import Runners

_LINKS_KEPT = 512


_link = lru_cache(_LINKS_KEPT)(pickle.loads)


class SegmentRunner:
    """Returns the values that it has made and that are not yet spent, and `PROGRESS`."""

    on_device = True

    def __init__(self, runners: Runners, stream: Stream, lend: Allocate, max_result_bytes: int) -> None:
        self._runners = runners
        self._stream = stream
        self._lend = lend
        self._max_result_bytes = max_result_bytes

    def run(
        self, inputs: DeviceTensors, outputs: tuple[str, ...], params: SegmentParams, scope: Scope
    ) -> DeviceTensors:
        turn_ends, done = time.perf_counter() + TURN_SECONDS, 0
        made: DeviceTensors = {}
        for pickled in params.links:
            link: SegmentOp = _link(pickled)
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
            self._stream.record().synchronize()  # or a device would be given every link at once
            if time.perf_counter() > turn_ends:
                break
        return made | {PROGRESS: np.array(done)}

    def trim(self) -> None:
        """It keeps nothing."""

    def _run_link(self, link: SegmentOp, given: list[Any], scope: Scope) -> DeviceTensors:
        runner = self._runners.find(link.key)
        assert isinstance(runner, OpRunner)
        if runner.on_device:  # these rely on the checks that the server makes of a single op
            meta_tensors = [meta_tensor(tuple(tensor.shape), self._stream.dtype_of(tensor)) for tensor in given]
            if (size := runner.op.check(meta_tensors, link.params)) > self._max_result_bytes:
                raise result_too_large(str(size), self._max_result_bytes)
        whole = scope.prepacked
        prepacked = _derived_for(link, whole) if whole.known else whole  # without resident inputs, it keeps nothing
        allocate = self._lend if link.returned else self._runners.kept_memory.allocate
        by_position = {str(position): tensor for position, tensor in enumerate(given)}
        results = runner.run(
            by_position, link.outputs, link.params, Scope(scope.interrupt, allocate, prepacked, scope.checks)
        )
        if prepacked is not whole:
            whole.added |= {(link.inputs[int(at)], form): made for (at, form), made in prepacked.added.items()}
            whole.room = prepacked.room
        self._runners.ran(link.key)
        if (size := size_of(results)) > self._max_result_bytes:
            raise result_too_large(str(size), self._max_result_bytes)
        return results


def _derived_for(link: SegmentOp, whole: PrepackCache) -> PrepackCache:
    """An op knows its inputs by position."""
    known = {
        str(position): {**whole.known[name], **{form: made for (of, form), made in whole.added.items() if of == name}}
        for position, name in enumerate(link.inputs)
        if name in whole.known
    }
    return PrepackCache(known, whole.room)
