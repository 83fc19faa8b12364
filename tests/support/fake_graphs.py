"""A CUDA graph recorder for the CPU, with the habits of a real one that can lead to wrong results."""

import torch

from tensorpier_server.backends.cuda_graphs import Recording


class FakeRecorder:
    """Its graphs read the very tensors that were recorded, and write to fixed outputs, which hold garbage until the
    first replay and after a replay of any other of its graphs."""

    records_alone = False

    def __init__(self, run, size=100):
        self.run, self.size, self.outputs = run, size, []

    def record(self, inputs):
        run, inputs, everyones = self.run, dict(inputs), self.outputs
        outputs = {name: torch.ones_like(tensor) for name, tensor in run(inputs).items()}
        everyones += outputs.values()

        def replay():
            for output in everyones:
                output.fill_(1)
            for name, fresh in run(inputs).items():
                outputs[name].copy_(fresh)

        return Recording(replay, outputs, self.size)
