"""Makes a model stoppable between its layers.

A stopping criterion would not do: Whisper goes on to its next window, and other models have no loop to ask it in.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from tensorpier.protocol.errors import Cause
from tensorpier_server.spec.runners import Interrupt

_current: ContextVar[Interrupt | None] = ContextVar("interrupt", default=None)


def add_checks(model: Any) -> None:
    import torch  # the decoders of files do without it

    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
            for layer in module:
                layer.register_forward_pre_hook(lambda *_: check())


@contextlib.contextmanager
def obeying(interrupt: Interrupt) -> Iterator[None]:
    token = _current.set(interrupt)
    try:
        yield
    finally:
        _current.reset(token)


def check() -> None:
    if (interrupt := _current.get()) is not None and interrupt.requested:
        raise Cause.TIMEOUT.error("it was interrupted")
