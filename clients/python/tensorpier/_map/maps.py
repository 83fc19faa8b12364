"""A map as its caller sees it: a generator, or an asynchronous one."""

from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable, Mapping
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from tensorpier import _requests
from tensorpier._map.flow import Flow, Source, Terms
from tensorpier._map.progress import progress_bar
from tensorpier._map.runtimes import Reader, Runtime, Tasks, Threads, run_blocking
from tensorpier._plans import Plan, Send
from tensorpier._requests import Version
from tensorpier._results import Outputs
from tensorpier._retries import Attempts, Timeout
from tensorpier._work import Work
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import Params

if TYPE_CHECKING:
    from tensorpier._base_client import BaseClient

DEFAULT_WINDOW = 512

_Item = TypeVar("_Item")
# The second kind is for an AsyncClient.
Items: TypeAlias = Iterable[_Item] | AsyncIterable[_Item]


class Map:
    """A map that has not begun. Nothing is read or sent until the first result is asked for."""

    _prepare: Callable[[Any], Work | Plan[Work]]
    _label: str
    _as_lists = False

    def __init__(
        self,
        client: "BaseClient",
        source: Any,
        keep: bool | str,
        timeout: Timeout,
        window: int,
        progress: bool,
        return_exceptions: bool,
    ) -> None:
        iterable = isinstance(source, Iterable | AsyncIterable) or hasattr(source, "__getitem__")
        if not iterable or isinstance(source, Mapping | str | bytes):
            kind = type(source).__name__
            raise Cause.BAD_REQUEST.error(f"a map takes an iterable with the inputs of each call, not a {kind}")
        if not isinstance(window, Integral) or window < 1:
            raise Cause.BAD_REQUEST.error(f"window must be a whole number from 1 up, but is {window!r}")
        self._client: BaseClient = client
        self._source: Any = source
        self._progress: bool = progress
        self._new_attempts: Callable[[], Attempts] = partial(client._attempts, timeout)
        adopt = partial(client._adopt, _requests.kept_as(keep)) if keep else None
        self._terms: Terms = Terms(adopt, int(window), client._seconds(timeout), client._retries, return_exceptions)

    def of_model(
        self, model: str, version: Version, outputs: Iterable[str] | None, priority: int, keep: bool | str
    ) -> Self:
        with_inputs, metadata = _requests.infer(model, version, outputs, priority, keep), None

        def ask_first(inputs: Mapping[str, Any]) -> Plan[Work]:
            nonlocal metadata
            call = self._client._dialect.model_metadata(model, _requests.version_text(version))
            metadata = yield Send(call, self._new_attempts())
            return with_inputs(inputs, metadata)

        def prepare(inputs: Mapping[str, Any]) -> Work | Plan[Work]:
            if not _requests.needs_metadata(inputs):
                return with_inputs(inputs, None)
            return ask_first(inputs) if metadata is None else with_inputs(inputs, metadata)

        self._label, self._prepare = model, prepare
        return self

    def of_op(self, op: str | int, params: Params, extras: Params, priority: int, keep: bool | str) -> Self:
        self._label, self._as_lists = str(op), True
        self._prepare = _requests.run_op(op, params, extras, priority, keep)
        return self

    def on_threads(self, follow: Callable[[Plan[Any]], Any]) -> Generator[Any, None, None]:
        threads = Threads(follow)
        flow = self._begin(threads, threads.reader_of(self._source))
        try:
            with progress_bar(self._label, self._source, self._progress) as advance:
                while flow.is_ready() or run_blocking(flow.wait()):
                    result = self._shaped(flow.take())
                    advance()
                    yield result
        finally:
            flow.close()
            threads.wait_for_the_source()

    async def on_tasks(self, follow: Callable[[Plan[Any]], Awaitable[Any]]) -> AsyncGenerator[Any, None]:
        tasks = Tasks(follow)
        flow = self._begin(tasks, tasks.reader_of(self._source))
        try:
            with progress_bar(self._label, self._source, self._progress) as advance:
                while flow.is_ready() or await flow.wait():
                    result = self._shaped(flow.take())
                    advance()
                    yield result
        finally:
            flow.close()
            await tasks.end()

    def _begin(self, runtime: Runtime, reader: Reader) -> Flow:
        client, may_reuse = self._client, not isinstance(self._source, list | tuple)
        prepare = self._prepare if self._terms.adopt is None else self._prepare_to_keep
        source = Source(reader, prepare, may_reuse)
        client._flows.add(flow := Flow(runtime, client._routes, source, self._terms, client._dialect))
        return flow

    def _prepare_to_keep(self, inputs: Any) -> Plan[Work]:
        yield from self._client._before_keeping(self._new_attempts())
        prepared = self._prepare(inputs)
        return prepared if isinstance(prepared, Work) else (yield from prepared)

    def _shaped(self, result: Any) -> Any:
        return result.in_order() if self._as_lists and isinstance(result, Outputs) else result
