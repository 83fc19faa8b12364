"""Loads a Hugging Face model's folder, through the module that serves its task."""

import importlib
import os
from functools import partial

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.text import Task
from tensorpier_server.backends.torch.loader import loading_lock
from tensorpier_server.backends.transformers.loaded import Loaded
from tensorpier_server.common.releases import require_release
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.runners import FinishLoad, Runner
from tensorpier_server.spec.text import ENCODER_TASKS, signature_of

_MODULES = {**dict.fromkeys(ENCODER_TASKS, "encoder"), Task.GENERATION: "decoder"}
_OLDEST_TORCH, _OLDEST_TRANSFORMERS = (2, 9), (5, 17)


def load(file: ModelFile, options: ModelOptions, device: Device) -> tuple[Runner, Description]:
    return prepare(file, options, device)()


def prepare(file: ModelFile, options: ModelOptions, device: Device) -> FinishLoad:
    """Imports the libraries and the model's code, which is most of a small model's load."""
    with loading_lock:
        _import_libraries(device)
        from tensorpier_server.backends.transformers.checkpoint import Checkpoint
        from tensorpier_server.backends.transformers.tasks import task_of

        checkpoint = Checkpoint(file.path.parent, options, device)
        task = options.task or task_of(checkpoint)
        try:
            module = importlib.import_module(f"{__package__}.{_MODULES.get(task, 'pipelines')}")
        except ImportError as failure:
            raise _not_installed(failure) from None
        checkpoint.import_code()
    return partial(_finish, partial(module.load, checkpoint, task), file, device)


def _finish(load_task: partial[Loaded], file: ModelFile, device: Device) -> tuple[Runner, Description]:
    runner, text, size, parameters, labels = load_task()
    reported = {"task": str(text.task), "torch_device": device.torch_device or "cpu", **parameters}
    return runner, Description(
        signature_of(text),
        RowVerdict.INDEPENDENT,
        "",
        file.backend,
        reported,
        loaded_bytes=size,
        labels=labels,
        text=text,
    )


def _import_libraries(device: Device) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        import torch
        import transformers
    except (ImportError, OSError) as failure:
        raise _not_installed(failure) from None
    require_release(torch, _OLDEST_TORCH, "a Hugging Face model")
    require_release(transformers, _OLDEST_TRANSFORMERS, "a Hugging Face model")
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if not device.on_torch:  # its driver has done so otherwise
        torch.set_num_threads(device.threads)


def _not_installed(failure: Exception) -> OdlaError:
    return Cause.LIBRARY_FAILED.error(
        f"a library that Hugging Face models need cannot be imported ({failure}); "
        "install them with: pip install 'tensorpier[transformers]'"
    )
