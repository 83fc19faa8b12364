"""An `AsyncClient` behind blocking calls, so that one test serves both clients."""

import asyncio
import contextlib
import inspect
import threading

import tensorpier

KINDS = ["sync", "async"]


class _Blocking:
    def __init__(self, wrapped, run):
        self._wrapped, self._run = wrapped, run

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self._wrapped, name)(*arguments, **options)
            return self._iterate(result) if inspect.isasyncgen(result) else self._run(result)

        return call

    def _iterate(self, results):
        try:
            while (result := self._run(anext(results, self))) is not self:
                yield result
        finally:
            self._run(results.aclose())

    def read(self, tensor):
        return self._run(tensor.numpy())


@contextlib.contextmanager
def client_of(kind, url, key=None, **options):
    """It also has `read(tensor)`."""
    if kind == "sync":
        with tensorpier.Client(url, key, **options) as pier:
            pier.read = lambda tensor: tensor.numpy()
            yield pier
        return

    def run(awaitable):
        async def wait():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), loop).result()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        pier = _Blocking(tensorpier.AsyncClient(url, key, **options), run)
        try:
            yield pier
        finally:
            pier.close()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
