"""Handles to computations on the server."""

import json
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeAlias, TypeVar

from tensorpier._calls import Call
from tensorpier._graphs import Blueprint, Build, trace
from tensorpier._leases import Leases
from tensorpier._plans import Plan, Send
from tensorpier._resident import Handle
from tensorpier._results import Outputs
from tensorpier._retries import Timeout
from tensorpier.protocol.arrays import is_untyped, to_array
from tensorpier.protocol.computations import is_computation_id, read_computation, write_computation
from tensorpier.protocol.documents import CreatedComputation
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause

if TYPE_CHECKING:
    from tensorpier._async_client import AsyncClient  # noqa: F401
    from tensorpier._base_client import BaseClient
    from tensorpier._client import Client  # noqa: F401

_Client = TypeVar("_Client", bound="BaseClient")
_Handle = TypeVar("_Handle", bound="ComputationHandle[Any]")
Source: TypeAlias = Build | str | os.PathLike[str]


class ComputationHandle(Generic[_Client]):
    """What the blocking and the asyncio computation share: an id on the server, and its lease."""

    def __init__(self, created: CreatedComputation, blueprint: Blueprint, client: _Client, leases: Leases) -> None:
        self.id = created["id"]
        self.inputs = created["inputs"]
        self.outputs = created["outputs"]
        self._blueprint = blueprint  # it also keeps the resident constants alive
        self._changed = created["changed"]
        self._client = client
        self._leases = leases
        self._freed = False

    def __del__(self) -> None:
        self._leases.drop(self.id)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(spec["name"] for spec in specs) for specs in (self.inputs, self.outputs))
        return f"<{type(self).__name__} ({inputs}) -> {outputs}{', freed' if self._freed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a computation cannot be copied or pickled, as it is freed when its one handle goes")

    def _typed(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Convert Python lists to the types of the arguments, which saves asking the server for them."""
        if not isinstance(inputs, Mapping) or not any(map(is_untyped, inputs.values())):
            return inputs
        types = {spec["name"]: ElementType.named(spec["datatype"]) for spec in self.inputs}
        return {
            name: to_array(f"input {name!r}", value, types.get(name)) if is_untyped(value) else value
            for name, value in inputs.items()
        }

    def _save(self, path: str | os.PathLike[str], timeout: Timeout) -> Plan[None]:
        if called := _called_computations(self._blueprint):
            raise Cause.BAD_REQUEST.error(
                f"a step calls {called[0]}, which a file cannot hold; serve that one as a model, and call it by name"
            )
        arrays = {}
        for name, constant in self._blueprint.constants.items():
            if isinstance(constant, Handle) and name in self._changed:
                raise Cause.BAD_REQUEST.error(
                    f"a step writes to {constant!r}, which a file cannot hold; make it an argument of the computation"
                )
            arrays[name] = (yield from constant._read(timeout)) if isinstance(constant, Handle) else constant
        yield partial(write_computation, path, self._blueprint.description, arrays)

    def _free(self, timeout: Timeout) -> Plan[None]:
        if not self._freed:
            if self._leases.closed.is_set():
                raise Cause.BAD_REQUEST.error("the client that made this computation is closed")
            yield from self._leases.free(self.id, self._client._attempts(timeout))
            self._freed = True


class Computation(ComputationHandle["Client"]):
    """Steps that the server has checked, and runs in one call.

    Its `id` serves wherever a model's name does. `inputs` and `outputs` are as in a model's metadata. It is freed
    by `free`, at the end of a `with`, or when it is collected.
    """

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
    ) -> Outputs[Any]:
        """As `Client.infer`. Steps that the chosen `outputs` do not need are left out."""
        infer: Callable[..., Outputs[Any]] = self._client.infer
        return infer(self.id, self._typed(inputs), outputs=outputs, priority=priority, keep=keep, timeout=timeout)

    def save(self, path: str | os.PathLike[str], *, timeout: Timeout = ...) -> None:
        """Write it with its constants, resident ones as they are now. A server serves NAME.computation as a model."""
        self._client._follow(self._save(path, timeout))

    def free(self, *, timeout: Timeout = ...) -> None:
        self._client._follow(self._free(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()


class AsyncComputation(ComputationHandle["AsyncClient"]):
    """`Computation` as an `AsyncClient` makes it: its calls are awaited, and it suits `async with`."""

    async def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
    ) -> Outputs[Any]:
        infer: Callable[..., Awaitable[Outputs[Any]]] = self._client.infer
        return await infer(self.id, self._typed(inputs), outputs=outputs, priority=priority, keep=keep, timeout=timeout)

    async def save(self, path: str | os.PathLike[str], *, timeout: Timeout = ...) -> None:
        await self._client._follow(self._save(path, timeout))

    async def free(self, *, timeout: Timeout = ...) -> None:
        await self._client._follow(self._free(timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.free()


def _called_computations(blueprint: Blueprint) -> list[str]:
    models = (step.get("model") or "" for step in json.loads(blueprint.description)["steps"])
    return list(filter(is_computation_id, models))


def create(
    kind: type[_Handle], client: "BaseClient", source: Source, ask: Callable[[Call[Any]], Any], timeout: Timeout
) -> Plan[_Handle]:
    """`ask` makes a call and waits for it, on the thread that runs the function."""
    dialect, leases = client._dialect, client._own_leases()
    blueprint: Blueprint
    if callable(source):
        blueprint = yield partial(trace, source, dialect, ask)
    else:
        blueprint = Blueprint(*(yield partial(read_computation, source)))
    attempts = client._attempts(timeout)
    yield from leases.free_dropped(attempts.time_left())
    constants = {name: each.id if isinstance(each, Handle) else each for name, each in blueprint.constants.items()}
    created: CreatedComputation = yield Send(dialect.create_computation(blueprint.description, constants), attempts)
    handle = kind(created, blueprint, client, leases)
    for name, each in blueprint.constants.items():
        if isinstance(each, Handle):
            each._become_constant(name in created["changed"])
    # What a step that is another computation does to that one's own constants is not in `changed`.
    if not created["changed"] and not _called_computations(blueprint):
        client._routes.resending.read_only[handle.id] = handle
    if leases.hold(handle.id, created["lease_seconds"]):
        client._start_keeper(leases)
    return handle
