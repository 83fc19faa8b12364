"""What a worker is told to load, as plain data. It is sent again after each restart."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Shape
from tensorpier.protocol.text import Task
from tensorpier_server.spec.backends import Backend
from tensorpier_server.spec.config_tensors import Listing

DEFAULT_BATCH_SIZE = 64


class SampleInput(NamedTuple):
    """One input of a warm-up request: zeros, random values, or the contents of `file`."""

    name: str
    element: ElementType | None  # None for the model's
    dims: Shape
    random: bool
    file: Path | None


class Sample(NamedTuple):
    """A warm-up request from a config's `model_warmup`, which is run `runs` times at each load."""

    label: str
    rows: int
    runs: int
    inputs: Sequence[SampleInput]


class ModelFile(NamedTuple):
    """The server's own copy of a model's file, which never changes. `size` includes its external weights."""

    backend: Backend
    path: Path
    size: int
    uploaded_weights: frozenset[str] | None = None  # for an upload, the external files that it must name, and no more
    # Keys for caches, as `path` differs at each start: the operator's file, and the state of that and of its weights.
    original: str = ""
    stamp: str = ""


class ModelOptions(NamedTuple):
    """How a backend is to run a model."""

    cuda_graphs: bool = True
    precision: Literal["fp16", "bf16"] | None = None  # inputs and outputs keep their types
    compile: bool = False
    max_batch_size: int = DEFAULT_BATCH_SIZE  # 0 where the config forbids batching
    rows_declared: bool = False  # by `dynamic_batching`: one tenant's requests may share a batch, whole
    batch_across_tenants: bool | None = None  # True stands for a proof, and False keeps tenants apart in spite of one
    pad_inputs: str = ""  # as the config has them; see `padding.padding_for`
    trim_outputs: str | None = None
    op_libraries: tuple[str, ...] = ()  # shared libraries with custom ops, which only the operator can name
    inference_mode: bool = True  # Triton's parameter INFERENCE_MODE, for TorchScript
    task: Task | None = None  # of a Hugging Face model, whose files tell it otherwise
    trust_remote_code: bool = False  # its repository's own code may run
    kv_cache_memory: int = 0  # the most bytes for a decoder's pages
    # The worker copies these from the `ModelSpec`.
    label: str = "a model"
    listing: Listing = Listing()
    max_run_seconds: float = math.inf


class ModelSpec(NamedTuple):
    """Loads a model's file under its config. The worker returns a `Description`."""

    label: str
    file: ModelFile
    options: ModelOptions
    listing: Listing
    samples: Sequence[Sample]
    max_run_seconds: float


class DeviceSupportQuery(NamedTuple):
    """Loads nothing. The worker returns why the backend's library cannot use its device, or an empty string."""

    backend: Backend


class BuiltinOpSpec(NamedTuple):
    """Loads a built-in op, whose kernels are already in the cache."""

    name: str
    kernel_cache: Path
    max_result_bytes: int


class UserOpSpec(NamedTuple):
    """Imports a plug-in. The worker returns the op's schema."""

    source: str
    max_result_bytes: int
    code: bytes | None  # of a file, as it was at the start, so that an edit does not take effect at a worker's death


class OnnxOpsSpec(NamedTuple):
    """Loads the runner of all ONNX's ops or, without a limit on results, the one that only infers their shapes."""

    max_result_bytes: int | None


LoadSpec: TypeAlias = ModelSpec | DeviceSupportQuery | BuiltinOpSpec | UserOpSpec | OnnxOpsSpec


class RunnerLoader(Protocol):
    """Loads runners into the workers, and loads them again after a restart."""

    async def load(
        self, key: str, spec: LoadSpec, on_lost: Callable[[OdlaError], None], proven: bool, urgent: bool = True
    ) -> Any:
        """Return the runner's description. `on_lost` is called if a restart cannot bring the runner back.

        `proven` says that the same thing has loaded before. After a restart, service waits a moment for `urgent` ones.
        """

    def unload(self, key: str) -> None: ...

    async def ask(self, question: LoadSpec) -> Any:
        """Sends a spec that loads nothing, and returns the worker's result."""


class UntrustedLoader(Protocol):
    """Loads what is not trusted, away from the worker that everyone shares."""

    async def try_out(self, spec: LoadSpec, size: int, on_host: bool = False) -> int:
        """The bytes that it takes once loaded. `size` is that of its files. `on_host` skips the accelerators."""
