"""Handles to torch modules on the server."""

import contextlib
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeAlias, TypeVar

from tensorpier import _uploads
from tensorpier._leases import Leases
from tensorpier._plans import Plan, Send
from tensorpier._results import Outputs
from tensorpier._retries import Attempts, Timeout
from tensorpier.protocol.documents import Renewal
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.leased_uploads import new_leased_name
from tensorpier.protocol.tensors import Array

if TYPE_CHECKING:
    from tensorpier._async_client import AsyncClient  # noqa: F401
    from tensorpier._base_client import BaseClient
    from tensorpier._client import Client  # noqa: F401
    from tensorpier._remote.export import Export
    from tensorpier._remote.interface import Interface

_Client = TypeVar("_Client", bound="BaseClient")
_Handle = TypeVar("_Handle", bound="ModuleHandle[Any]")
BatchAxis: TypeAlias = int | Mapping[str, int | None] | None
FreeAxes: TypeAlias = int | Iterable[int] | Mapping[str, int | Iterable[int]]

# Short, as someone may be waiting on Ctrl-C. What is not removed goes when its lease runs out.
_REMOVAL_SECONDS = 2.0


class ModuleHandle(Generic[_Client]):
    """What the blocking and the asyncio remote module share: an upload's name, and its lease."""

    def __init__(self, name: str, interface: "Interface", client: _Client, leases: Leases) -> None:
        self.name = name
        self._interface = interface
        self._client = client
        self._leases = leases
        self._freed = False

    def __del__(self) -> None:
        self._leases.drop(self.name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._interface}{', freed' if self._freed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a remote module cannot be copied or pickled, as it is freed when its one handle goes")

    def _call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Plan[Any]:
        if self._leases.closed.is_set():
            raise Cause.BAD_REQUEST.error("the client that made this remote module is closed")
        tensors = self._interface.take(args, kwargs)
        outputs = yield from self._run(self._interface.encode(tensors), ...)
        return self._interface.give(outputs, tensors)

    def _run(self, inputs: Mapping[str, Array], timeout: Timeout) -> Plan[Outputs[Array]]:
        return self._client._infer(self.name, inputs, None, None, 0, False, None, self._client._attempts(timeout))

    def _free(self, attempts: Attempts) -> Plan[None]:
        if not self._freed and not self._leases.closed.is_set():
            yield from self._leases.free(self.name, attempts)
        self._freed = True


class RemoteModule(ModuleHandle["Client"]):
    """A torch module on the server, which is called as the module was. `name` is that of its upload.

    It is removed by `free`, at the end of a `with`, when it is collected, or when its client closes.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._client._follow(self._call(args, kwargs))

    def free(self, *, timeout: Timeout = ...) -> None:
        self._client._follow(self._free(self._client._attempts(timeout)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()


class AsyncRemoteModule(ModuleHandle["AsyncClient"]):
    """`RemoteModule` as an `AsyncClient` makes it: its calls are awaited, and it suits `async with`."""

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._client._follow(self._call(args, kwargs))

    async def free(self, *, timeout: Timeout = ...) -> None:
        await self._client._follow(self._free(self._client._attempts(timeout)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.free()


def create_module(
    kind: type[_Handle],
    client: "BaseClient",
    module: Any,
    example: Any,
    batch_axis: BatchAxis,
    free_axes: FreeAxes,
    progress: bool,
    timeout: Timeout,
) -> Plan[_Handle]:
    dialect, leases, name = client._dialect, client._own_leases(), new_leased_name()
    # First, so that a wrong address or key is reported before the export and not after it.
    renewal: Renewal = yield Send(dialect.renew_tensors([]), client._attempts(timeout))
    with TemporaryDirectory(prefix="tensorpier-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        export: Export = yield partial(_export, module, example, batch_axis, free_axes, path)
        yield from leases.free_dropped(client._seconds(timeout))
        yield from _uploads.upload(dialect, path, name, progress, partial(client._attempts, timeout))
    handle = kind(name, export.interface, client, leases)
    if leases.hold(name, renewal["lease_seconds"]):
        client._start_keeper(leases)
    try:
        for probe in export.probes:
            try:
                outputs = yield from handle._run(export.interface.encode(probe.inputs), timeout)
            except OdlaError as error:
                raise error.cause.error(f"the export of {export.interface.title} fails on {probe}: {error}") from error
            yield partial(probe.check, export.interface, outputs)
    except GeneratorExit:  # nobody is left to take another step
        raise
    except BaseException:
        with contextlib.suppress(OdlaError):
            yield from handle._free(Attempts(_REMOVAL_SECONDS, retries=0))
        raise
    return handle


def _export(module: Any, example: Any, batch_axis: BatchAxis, free_axes: FreeAxes, path: Path) -> "Export":
    try:
        from tensorpier._remote.export import export
    except ImportError as missing:
        if (missing.name or "").startswith("torch.") and (torch := sys.modules.get("torch")):
            raise ImportError(
                f"pier.remote needs torch 2.13 or later, and torch {torch.__version__} is installed"
            ) from missing
        if not isinstance(missing, ModuleNotFoundError):
            raise
        raise ModuleNotFoundError(
            f"pier.remote needs torch and onnxscript, and {missing.name} is missing: install those two, "
            "or the SDK with its extra, as in pip install './clients/python[remote]'",
            name=missing.name,
        ) from missing
    return export(module, example, batch_axis, free_axes, path)
