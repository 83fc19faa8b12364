"""What the author of a device op writes."""

from abc import abstractmethod
from collections.abc import Sequence

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.params import P


class DeviceOpDefinition(OpDefinition[P]):
    """`compute` serves the CPU backend. For the torch backend, its family's `on_torch.py` has a function."""

    def reads_sizes(self, input_count: int) -> bool:
        return False

    def exact_shapes(self, inputs: Sequence[Array], params: P) -> list[Shape]:
        """The values may be on the device alone, so shapes, types and params must tell."""
        return self.reshape([array.shape for array in inputs], params)

    @abstractmethod
    def cpu_kernel(self) -> str:
        """What computes it on this CPU, in a few words."""
