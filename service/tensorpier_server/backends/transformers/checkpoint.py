"""A Hugging Face model's folder, read through transformers and placed on a device."""

import contextlib
import json
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import torch
import transformers

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.backends.torch.loader import loading_lock
from tensorpier_server.backends.transformers import default_dtype
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelOptions

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_LONGEST_REASON = 400

log = logging.getLogger(__name__)


class _Config(TypedDict, total=False):
    """What is read of config.json before transformers has checked it."""

    model_type: str | None
    architectures: list[str] | None
    auto_map: dict[str, Any] | None


class Checkpoint:
    """The config, the tokenizer and the weights in one folder. Nothing is downloaded."""

    def __init__(self, folder: Path, options: ModelOptions, device: Device) -> None:
        self.folder = folder
        self.options = options
        self.device = device
        self.torch_device = torch.device(device.torch_device or "cpu")
        self.reading: dict[str, Any] = {"local_files_only": True, "trust_remote_code": options.trust_remote_code}
        self._refuse_what_is_not_served()
        with reading("its config.json"):
            self.config: Any = transformers.AutoConfig.from_pretrained(folder, **self.reading)

    @property
    def dtype(self) -> torch.dtype | str:
        """Most CPUs are slow at 16 bits, and there the rounding of a batch would change greedy text."""
        if self.options.precision is not None:
            return _DTYPES[self.options.precision]
        return "auto" if self.device.is_accelerator else torch.float32

    def json(self, name: str, form: Any = dict) -> Any:
        """One of its files, which must fit the type `form`, or an empty dict if it has none of that name."""
        if not (path := self.folder / name).exists():
            return {}
        with reading(f"its {name}"):
            msgspec.convert(document := json.loads(path.read_bytes()), form)
            json.dumps(document, ensure_ascii=False).encode()  # which fails on a lone surrogate
        return document

    def import_code(self) -> None:
        """transformers imports a family's code on first use."""
        with contextlib.suppress(Exception):  # the load says why
            transformers.MODEL_MAPPING[type(self.config)]

    def tokenizer(self) -> Any:
        with loading_lock, reading("its tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, **self.reading)
        # Without its files, transformers makes one that knows only the special tokens.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
            raise Cause.NOT_FOUND.error("it has no tokenizer; save that into its folder too")
        return tokenizer

    def model(self, auto_class: Any, unused: Collection[str] = (), **arguments: Any) -> Any:
        """`unused` names the modules whose weights may be missing, as nothing reads their results."""
        # While it builds a model, transformers replaces functions of torch.
        with loading_lock, default_dtype.for_this_thread(), reading("its weights"):
            model, report = auto_class.from_pretrained(
                self.folder, dtype=self.dtype, output_loading_info=True, **self.reading, **arguments
            )
        ignored = {*unused, "num_batches_tracked", "masked_spec_embed"}  # only training reads these two
        if missing := sorted(key for key in report["missing_keys"] if ignored.isdisjoint(key.split("."))):
            raise Cause.BAD_REQUEST.error(
                f"its files lack {len(missing)} of the weights of a {type(model).__name__}, such as "
                f"{quoted(missing[0])}, which would be random; check that it was trained for this `task`"
            )
        model = model.to(self.torch_device).eval().requires_grad_(False)
        if self.torch_device.type == "cpu":
            # They are still pages of the files, which may be links to the hub's cache, and are not aligned.
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.clone()
        return model

    def _refuse_what_is_not_served(self) -> None:
        written = self.json("config.json", _Config)
        if quantised := written.get("quantization_config") or written.get("quantization"):
            method = quantised.get("quant_method", "") if isinstance(quantised, dict) else ""
            raise Cause.NOT_OFFERED.error(
                f"its weights are quantised ({method or 'quantization_config'}), which is not served; "
                "use the model that they were made from"
            )
        # Where transformers has since taken the family in, the repository's code is a copy that is not needed.
        kind, own = written.get("model_type"), written.get("auto_map")
        is_built_in = kind in transformers.CONFIG_MAPPING and all(
            hasattr(transformers, name) for name in written.get("architectures") or []
        )
        repositories = {str(each).partition("--")[0] for each in (own or {}).values() if "--" in str(each)}
        if own and not self.options.trust_remote_code:
            if not is_built_in:
                raise Cause.NOT_PERMITTED.error(
                    "it needs its repository's own code (auto_map); if you trust that, set trust_remote_code = true"
                )
            log.warning("%s runs transformers' code and not its own, as trust_remote_code is off", self.options.label)
        elif repositories:
            raise Cause.NOT_OFFERED.error(
                f"its auto_map takes code from another repository, {quoted(min(repositories))}, which is not fetched; "
                "copy the model and that code into one folder, and name the code there"
            )


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """transformers and its libraries report a bad file by errors of any class."""
    try:
        yield
    except (OdlaError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as failure:
        cause = Cause.LIBRARY_FAILED if isinstance(failure, ImportError) else Cause.BAD_REQUEST
        summary = " ".join(str(failure).strip().partition("\n\n")[0].split())[:_LONGEST_REASON]
        raise cause.error(f"{what} cannot be read: {summary or type(failure).__name__}") from None


def tokenizer_json(tokenizer: Any) -> str:
    """The form in which the engine, which does not import transformers, reads a tokenizer."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise Cause.NOT_OFFERED.error(f"its tokenizer, {type(tokenizer).__name__}, has no tokenizer.json")
    return str(backend.to_str())


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
