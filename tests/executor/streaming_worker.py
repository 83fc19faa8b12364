"""A worker on the simulated accelerator, whose models send `x[0, 0]` outputs ahead of their last."""

import os

import numpy as np

from benchmarks.simulated import worker

CRASHES = -1


class Runner(worker.Runner):
    def run(self, inputs, outputs, params, scope):
        (x,) = inputs["x"]
        partial = np.empty((1, int(x[0, 1])), np.float32)
        for number in range(int(x[0, 0])):
            partial[:] = number
            scope.emit({"y": partial})
        if x[0, 2] == CRASHES:
            self._card.reserve(0.2)
            super().run(inputs, outputs, params, scope)
            worker.Stream.of_thread.stream.record().synchronize()
            os._exit(3)
        return super().run(inputs, outputs, params, scope)


if __name__ == "__main__":
    worker.serve(Runner)
