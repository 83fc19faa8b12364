"""A Hugging Face model's folder, read through transformers and placed on a device."""

from pathlib import Path
from typing import Any

import torch
import transformers

from tensorpier.protocol.errors import Cause
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelOptions

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Checkpoint:
    """The config, the tokenizer and the weights in one folder. Nothing is downloaded."""

    def __init__(self, folder: Path, options: ModelOptions, device: Device) -> None:
        self.folder = folder
        self.options = options
        self.device = device
        self.torch_device = torch.device(device.torch_device or "cpu")
        self.reading: dict[str, Any] = {"local_files_only": True, "trust_remote_code": options.trust_remote_code}
        self.config: Any = transformers.AutoConfig.from_pretrained(folder, **self.reading)

    @property
    def dtype(self) -> torch.dtype | str:
        """Most CPUs are slow at 16 bits, and there the rounding of a batch would change greedy text."""
        if self.options.precision is not None:
            return _DTYPES[self.options.precision]
        return "auto" if self.device.is_accelerator else torch.float32

    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder, **self.reading)

    def model(self, auto_class: Any, **arguments: Any) -> Any:
        model = auto_class.from_pretrained(self.folder, dtype=self.dtype, **self.reading, **arguments)
        return model.to(self.torch_device).eval().requires_grad_(False)


def tokenizer_json(tokenizer: Any) -> str:
    """The form in which the engine, which does not import transformers, reads a tokenizer."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise Cause.NOT_OFFERED.error(f"its tokenizer, {type(tokenizer).__name__}, has no tokenizer.json")
    return str(backend.to_str())


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
