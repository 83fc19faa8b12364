"""Runs consecutive ops of a computation as one job, until its turn is over."""

import pickle
import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.devices.driver import Stream
from tensorpier_server.spec.op_jobs import PROGRESS, TURN_SECONDS, SegmentOp, SegmentParams
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import DeviceTensors, meta_tensor, result_too_large, size_of
from tensorpier_server.worker.runners import Runners

if TYPE_CHECKING:
    from tensorpier_server.worker.op_runners import OpRunner

_OPS_KEPT = 512


_unpickled = lru_cache(_OPS_KEPT)(pickle.loads)


class SegmentRunner:
    """Runs a segment's ops. It returns the values that later steps still need, and `PROGRESS`."""

    on_device = True

    def __init__(self, runners: Runners, stream: Stream, max_result_bytes: int) -> None:
        self.takes_turns = True  # otherwise it runs all the ops that it is given
        self._runners = runners
        self._stream = stream
        self._max_result_bytes = max_result_bytes

    def run(
        self, inputs: DeviceTensors, outputs: tuple[str, ...], params: SegmentParams, scope: Scope
    ) -> DeviceTensors:
        turn_ends, done = time.perf_counter() + TURN_SECONDS, 0
        made: DeviceTensors = {}
        for pickled in params.ops:
            op: SegmentOp = _unpickled(pickled)
            given = [made[name] if name in made else inputs[name] for name in op.inputs]
            for position in op.changed:
                if op.inputs[position] not in params.in_place:
                    given[position] = self._stream.copy(given[position])
            try:
                made |= self._run_op(op, given, scope)
            except OdlaError as error:
                raise type(error)(error.cause, f"step {op.step!r}: {error}") from None
            for name in op.spent:
                made.pop(name, None)
            done += 1
            self._stream.record().synchronize()  # or a device would be given every op at once
            if time.perf_counter() > turn_ends and self.takes_turns:
                break
        return made | {PROGRESS: np.array(done)}

    def trim(self) -> None:
        """It keeps nothing."""

    def _run_op(self, op: SegmentOp, given: list[Any], scope: Scope) -> DeviceTensors:
        runner = cast("OpRunner", self._runners.find(op.key))
        if runner.on_device:  # these rely on the checks that the server makes of a single op
            meta_tensors = [meta_tensor(tuple(tensor.shape), self._stream.dtype_of(tensor)) for tensor in given]
            if (size := runner.op.check(meta_tensors, op.params)) > self._max_result_bytes:
                raise result_too_large(str(size), self._max_result_bytes)
        whole = scope.prepacked
        prepacked = _cache_for(op, whole) if whole.known else whole  # without resident inputs, it keeps nothing
        by_position = {str(position): tensor for position, tensor in enumerate(given)}
        results = runner.run(
            by_position, op.outputs, op.params, Scope(scope.interrupt, scope.allocate, prepacked, scope.checks)
        )
        if prepacked is not whole:
            whole.added |= {(op.inputs[int(at)], form): made for (at, form), made in prepacked.added.items()}
            whole.room = prepacked.room
        if (size := size_of(results)) > self._max_result_bytes:
            raise result_too_large(str(size), self._max_result_bytes)
        return results


def _cache_for(op: SegmentOp, whole: PrepackCache) -> PrepackCache:
    """An op knows its inputs by position."""
    known = {
        str(position): {**whole.known[name], **{form: made for (of, form), made in whole.added.items() if of == name}}
        for position, name in enumerate(op.inputs)
        if name in whole.known
    }
    return PrepackCache(known, whole.room)
