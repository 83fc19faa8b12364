"""A worker's lane, on a stream whose copies happen only when it is waited for."""

import socket

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier_server.devices.driver import HostEvent, NumpyDriver, NumpyStream
from tensorpier_server.ipc import messages
from tensorpier_server.ipc.arena import SHARED_BYTES, Arena, ArenaReader, create_file
from tensorpier_server.ipc.bindings import READ
from tensorpier_server.ipc.tensors import pack
from tensorpier_server.worker.lane import OverlapClock, WorkerLane, WorkerState
from tensorpier_server.worker.runners import Runners
from tensorpier_server.worker.store import WorkerStore


class LateStream(NumpyStream):
    """Like a device, it holds only the address that it is to copy to. It cannot download integers."""

    def __init__(self):
        self.pending = []

    def download(self, tensor, allocate):
        if tensor.dtype.kind == "i":
            raise Cause.BAD_DTYPE.error("it cannot cross the wire")
        array = allocate((SHARED_BYTES,), tensor.dtype)
        self.pending.append(array.ctypes.data)
        return array

    def record(self):
        stream = self

        class Event(HostEvent):
            def synchronize(self):
                stream.pending.clear()

        return Event()


def test_memory_that_the_device_has_yet_to_write_is_not_reused_when_a_later_output_fails():
    stream, results, reused = LateStream(), Arena(create_file()), []

    def allocate_for_the_other_lane(failure):
        reused.append(results.empty((SHARED_BYTES,), np.dtype(np.float32)).ctypes.data in stream.pending)
        return failure

    stream.to_client_error = allocate_for_the_other_lane
    state = WorkerState(
        Runners(NumpyDriver(), results), WorkerStore(), OverlapClock(), ArenaReader(create_file()), results, 2**20
    )
    inputs = pack({"a": np.zeros(1, np.float32), "b": np.zeros(1, np.int32)}.items(), results, [])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(messages.frame(messages.Submit([messages.RunBatch(0, READ, [inputs], (), None, b"", b"")], [])))
        ours.shutdown(socket.SHUT_WR)
        WorkerLane(messages.MAIN, theirs, stream, state).serve()
    assert reused == [False]
