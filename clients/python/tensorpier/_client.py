"""The blocking client."""

import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from tensorpier import _computations, _requests, _text, _uploads
from tensorpier._base_client import CLOSING_SECONDS, BaseClient
from tensorpier._calls import Call, Kept, Result
from tensorpier._computations import Computation, Source
from tensorpier._connect import Wire
from tensorpier._following import follow, send
from tensorpier._leases import Leases
from tensorpier._map.maps import DEFAULT_WINDOW, Items, Map
from tensorpier._plans import Plan
from tensorpier._remote.modules import BatchAxis, FreeAxes, RemoteModule, create_module
from tensorpier._requests import InferOptions, OpOptions, Parameters, Version
from tensorpier._resident import Leased
from tensorpier._results import OutputList, Outputs
from tensorpier._retries import Timeout
from tensorpier._sequences import Sequence as ModelSequence
from tensorpier._streams import Stream
from tensorpier._text import Prompt, Sampling
from tensorpier._usage import Moment, moment_text
from tensorpier._xp.namespace import Namespace, namespace_of
from tensorpier._xp.tensor import ResidentTensor
from tensorpier.protocol.documents import ModelMetadata, ModelState, OpSchema, ServerDevices, ServerStatus, UsageReport
from tensorpier.protocol.op_call import Params
from tensorpier.protocol.overview import Overview
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array, Shape


class Client(BaseClient):
    """A connection to a server, which threads may share.

    `timeout` is the default for each call, in seconds, retries included; None means no limit. `retries` bounds
    how often a retryable failure is tried again; None leaves that to the timeout. `name` is whose share of the
    device the calls draw on, `user@host` by default. `ca_file` names the authorities to trust for TLS, and
    `cert_file` and `key_file` a client certificate. `shared_memory=False` keeps large tensors on the network even
    where the server is on this host. A failed call raises `OdlaError`.
    """

    _keeper: threading.Thread | None = None

    @property
    def xp(self) -> Namespace:
        """The Python array API over resident tensors. Its calls run as one graph, when a value is needed."""
        return namespace_of(self)

    @overload
    def infer(
        self, model: str, inputs: Mapping[str, Any], *, keep: Literal[False] = False, **options: Unpack[InferOptions]
    ) -> Outputs[Array]: ...

    @overload
    def infer(
        self, model: str, inputs: Mapping[str, Any], *, keep: Literal[True] | str, **options: Unpack[InferOptions]
    ) -> Outputs[ResidentTensor]: ...

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        parameters: Parameters = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
    ) -> Outputs[Any]:
        """Run a model. Arrays must have its element types; Python lists are converted to them.

        With `keep`, True or a `Residency`, the outputs stay on the server and come back as handles.
        `parameters` are for a Python model to read.
        """
        custom, attempts = (
            None if parameters is None else _requests.custom_parameters(parameters),
            self._attempts(timeout),
        )
        return self._follow(self._infer(model, inputs, outputs, version, priority, keep, custom, attempts))

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        parameters: Parameters = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Generator[Outputs[Array], None, None]:
        """Run a model, and yield each of its responses as it comes. Leaving the loop cancels the request.

        `timeout` is for the whole stream, which has no limit without it.
        """
        custom = _requests.custom_parameters(parameters)
        return self._read(self._stream(model, inputs, outputs, version, priority, custom, timeout))

    def embed(
        self,
        model: str,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        version: Version = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> Array:
        """The texts' embeddings, as float32 of [n, width]. A lone string gives [width]."""
        call = _text.embed(texts, dimensions, prompt_name, truncate)
        return self._follow(self._infer_text(model, call, version, priority, timeout))

    def rerank(
        self,
        model: str,
        query: str,
        documents: str | Iterable[str],
        *,
        truncate: bool = False,
        version: Version = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> Array:
        """Each document's score for the query, as float32 of [n] in the documents' order. Higher is better."""
        call = _text.rerank(query, documents, truncate)
        return self._follow(self._infer_text(model, call, version, priority, timeout))

    def generate(
        self,
        model: str,
        prompt: Prompt,
        *,
        version: Version = None,
        priority: int = 0,
        timeout: float | None = None,
        **sampling: Unpack[Sampling],
    ) -> Generator[str, None, None]:
        """Yield the pieces of a text as they come. Leaving the loop cancels the request.

        A list of messages is a chat to answer. A string is continued as it is, without the chat template.
        """
        call = _text.generate(prompt, sampling)
        responses = self.stream(
            model, call.inputs, outputs=[call.output], version=version, priority=priority, timeout=timeout
        )
        return _text.pieces(responses)

    def sequence(self, model: str, *, version: Version = None, id: int | str | None = None) -> ModelSequence:
        """A sequence of calls to a stateful model, for a `with` block. Its id is random unless one is given."""
        return ModelSequence(self, model, version, id)

    @overload
    def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        keep: Literal[False] = False,
        **options: Unpack[OpOptions],
    ) -> OutputList[Array]: ...

    @overload
    def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        keep: Literal[True] | str,
        **options: Unpack[OpOptions],
    ) -> OutputList[ResidentTensor]: ...

    def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        extras: Params = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
    ) -> OutputList[Any]:
        """Run an op, by name or number. `params` is a dict, or the bytes of its C struct with the rest in `extras`."""
        work = _requests.run_op(op, params, extras, priority, keep)(inputs)
        outputs = self._follow(self._carry(work, self._attempts(timeout)))
        return outputs.in_order()

    def map(
        self,
        model: str,
        inputs: Items[Mapping[str, Any]],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
        window: int = DEFAULT_WINDOW,
        progress: bool = True,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        """`infer` on each dict of inputs, with up to `window` in flight. Yields the outputs in order.

        `inputs` is read on another thread. `timeout` is for each item, from when it is the next to be yielded. A failed
        item raises an `OdlaError` with its `index` or, with `return_exceptions`, yields it.
        """
        each = Map(self, inputs, keep, timeout, window, progress, return_exceptions)
        return each.of_model(model, version, outputs, priority, keep).on_threads(self._follow)

    def map_op(
        self,
        op: str | int,
        inputs: Items[Sequence[Any]],
        params: Params = None,
        *,
        extras: Params = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
        window: int = DEFAULT_WINDOW,
        progress: bool = True,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        """`map` for an op: `run_op` on each list of inputs."""
        each = Map(self, inputs, keep, timeout, window, progress, return_exceptions)
        return each.of_op(op, params, extras, priority, keep).on_threads(self._follow)

    def put(self, array: Any, *, residency: str = Residency.PERSISTENT, timeout: Timeout = ...) -> ResidentTensor:
        """Copy an array to the server, where it stays while its handle lives."""
        work = _requests.put(array, residency)
        kept: Outputs[ResidentTensor] = self._follow(self._carry(work, self._attempts(timeout)))
        return kept.in_order()[0]

    def computation(self, source: Source, *, timeout: Timeout = ...) -> Computation:
        """Create one from a saved file, or from a function that takes a `Graph` and returns its outputs by name."""
        ask = partial(self._call, timeout=timeout)
        return self._follow(_computations.create(Computation, self, source, ask, timeout))

    def op_shapes(
        self,
        op: str | int,
        shapes: Iterable[Iterable[int]],
        params: Params = None,
        *,
        extras: Params = None,
        timeout: Timeout = ...,
    ) -> list[Shape]:
        """An op's output shapes for these input shapes, or their upper bound where they depend on values."""
        return self._call(_requests.op_shapes(self._dialect, op, shapes, params, extras), timeout)

    def op_dtypes(
        self,
        op: str | int,
        dtypes: Iterable[DTypeLike],
        params: Params = None,
        *,
        extras: Params = None,
        timeout: Timeout = ...,
    ) -> list[np.dtype[Any]]:
        """An op's output dtypes for these input dtypes."""
        return self._call(_requests.op_dtypes(self._dialect, op, dtypes, params, extras), timeout)

    def ops(self, *, timeout: Timeout = ...) -> list[OpSchema]:
        """The schema of every op."""
        return self._call(self._dialect.ops(), timeout)

    def status(self, *, timeout: Timeout = ...) -> ServerStatus:
        return self._call(self._dialect.status(), timeout)

    def devices(self, *, timeout: Timeout = ...) -> ServerDevices:
        """What the server's machine has, why each other type is absent, and what the server uses."""
        return self._call(self._dialect.devices(), timeout)

    def usage(self, *, since: Moment = None, until: Moment = None, timeout: Timeout = ...) -> list[UsageReport]:
        """What the caller's tenant has used or, for an admin, what each has. A time without a zone is local."""
        return self._call(self._dialect.usage(moment_text("since", since), moment_text("until", until)), timeout)

    def overview(self, *, timeout: Timeout = ...) -> Overview:
        """Shares over time, queues, latency, memory, models and recent faults, as far as the key may see them."""
        return self._call(self._dialect.overview(), timeout)

    def models(self, *, timeout: Timeout = ...) -> list[ModelState]:
        """Every version of every model, and whether it is ready."""
        return self._call(self._dialect.models(), timeout)

    def model_metadata(self, model: str, *, version: Version = None, timeout: Timeout = ...) -> ModelMetadata:
        return self._call(self._dialect.model_metadata(model, _requests.version_text(version)), timeout)

    def load(self, model: str, *, timeout: Timeout = ...) -> None:
        """Load or reload a model that the server can find, and wait until it is usable."""
        self._call(self._dialect.load(model), timeout)

    def upload(
        self, path: str | os.PathLike[str], *, name: str | None = None, progress: bool = True, timeout: Timeout = ...
    ) -> str:
        """Send an .onnx file or a model's folder, and return its name once it serves. `timeout` is for each step."""
        return self._follow(_uploads.upload(self._dialect, path, name, progress, partial(self._attempts, timeout)))

    def remote(
        self,
        module: Any,
        example: Any,
        *,
        batch_axis: BatchAxis = 0,
        free_axes: FreeAxes = (),
        progress: bool = True,
        timeout: Timeout = ...,
    ) -> RemoteModule:
        """Export a torch module to ONNX, upload it, check it, and return a callable that stands for it.

        `example` is a tensor, a tuple of arguments or a dict of keyword arguments. Calls may change the sizes of
        `batch_axis` and `free_axes`, each of which may also be a dict by input. `timeout` is for each step.
        """
        return self._follow(
            create_module(RemoteModule, self, module, example, batch_axis, free_axes, progress, timeout)
        )

    def unload(self, model: str, *, timeout: Timeout = ...) -> None:
        """Unload a model, or delete an upload."""
        self._call(self._dialect.unload(model), timeout)

    def pin(self, model: str, version: int | str, *, timeout: Timeout = ...) -> None:
        """Serve only this version, across loads, reloads and restarts, until `unpin`. It is for admins."""
        self._call(_requests.pin(self._dialect, model, version), timeout)

    def unpin(self, model: str, *, timeout: Timeout = ...) -> None:
        """Go back to the versions that the model's version policy selects."""
        self._call(self._dialect.unpin(model), timeout)

    def close(self) -> None:
        """Resident tensors are no longer renewed, and go when their leases run out."""
        self._end_calls()
        self._follow(self._end_leases())
        if self._keeper is not None:
            self._keeper.join(CLOSING_SECONDS)
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, wire: Wire) -> None:
        self._transport = wire.transport()

    def _call(self, call: Call[Result], timeout: Timeout) -> Result:
        return send(self._transport, call, self._attempts(timeout))

    def _follow(self, plan: Plan[Result]) -> Result:
        return follow(self._transport, plan)

    def _read(self, plan: Plan[Stream]) -> Generator[Outputs[Any], None, None]:
        yield from self._follow(plan).read(self._transport)

    def _handle(self, kept: Kept, leases: Leases, residency: str) -> ResidentTensor:
        return ResidentTensor._of(self.xp, Leased(kept, self, leases), residency == Residency.NOT_KEPT)

    def _start_keeper(self, leases: Leases) -> None:
        keeper = threading.Thread(target=self._keep_leases, args=(leases,), name="tensorpier-leases", daemon=True)
        keeper.start()
        self._keeper = keeper

    def _keep_leases(self, leases: Leases) -> None:
        while leases.keeper_is_needed():
            self._follow(leases.upkeep())
            leases.closed.wait(leases.pause())
