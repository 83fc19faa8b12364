"""Gives the thread that builds a model a default type of its own.

transformers builds a 16-bit model by changing torch's default type, which all threads share. Another model's run would
meanwhile make its masks, positions and quotients in 16 bits.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

_FACTORIES = frozenset(
    getattr(torch, name)
    for name in ("empty", "zeros", "ones", "full", "eye", "rand", "randn", "arange", "linspace", "logspace", "tensor")
)


class _OwnDefault(TorchFunctionMode):
    """A mode holds only in the thread that has entered it."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.shared = self.dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        made = func(*args, **(kwargs := kwargs or {}))
        if self.dtype == self.shared or func not in _FACTORIES or kwargs.get("dtype") or made.dtype != self.shared:
            return made
        is_copy = func is torch.tensor and args and hasattr(args[0], "dtype")
        return made if is_copy else func(*args, **{**kwargs, "dtype": self.dtype})


@contextlib.contextmanager
def for_this_thread() -> Iterator[None]:
    """One thread at a time may be in this block."""
    get_shared, set_shared = torch.get_default_dtype, torch.set_default_dtype
    builder, own = threading.get_ident(), _OwnDefault(get_shared())

    def get_default_dtype() -> torch.dtype:
        return own.dtype if threading.get_ident() == builder else get_shared()

    def set_default_dtype(d: torch.dtype, /) -> None:
        if threading.get_ident() == builder:
            own.dtype = d
        else:
            set_shared(d)

    def convert(_module: object, _name: str, parameter: torch.nn.Parameter) -> None:
        """No mode sees `torch.Tensor(size)`. So it alone is not on the meta device, where a model is built."""
        if get_default_dtype() != own.shared == parameter.dtype and parameter.is_cpu:
            parameter.data = parameter.data.to(own.dtype)

    torch.get_default_dtype, torch.set_default_dtype = get_default_dtype, set_default_dtype
    try:
        with own, register_module_parameter_registration_hook(convert):
            yield
    finally:
        torch.get_default_dtype, torch.set_default_dtype = get_shared, set_shared
