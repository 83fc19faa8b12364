"""Makes a program stoppable between its nodes, and tells which node it has reached."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.torch import nodes
from tensorpier_server.spec.runners import Interrupt

# Launched kernels cannot be stopped, so in a long run the host stays at most twice this far ahead of the device.
_NODES_AHEAD = 32


@dataclass(slots=True)
class Progress:
    """How far one run has come, and whether it should stop."""

    interrupt: Interrupt
    new_event: Callable[[], Any] | None = None  # given if the host is to wait for the device as it goes
    reached: int = -1
    _passed: int = 0
    _event: Any = None

    def reach(self, position: int) -> None:
        self.reached = position
        if self.new_event is not None:
            self._passed += 1
            if self._passed % _NODES_AHEAD == 0:
                if self._event is not None:
                    self._event.synchronize()
                self._event = self.new_event()
                self._event.record()
        if self.interrupt.requested:
            raise Cause.TIMEOUT.error("it was interrupted")


current: ContextVar[Progress] = ContextVar("progress")


def _checkpoint(position: int) -> None:
    current.get().reach(position)


def add_checkpoints(module: GraphModule) -> list[Node]:
    """Returns the nodes by the positions that `Progress` reports. The caller recompiles the module."""
    calls = list(nodes.calls(module))
    for position, node in enumerate(calls):
        with node.graph.inserting_before(node):
            node.graph.call_function(_checkpoint, (position,))
    return calls
