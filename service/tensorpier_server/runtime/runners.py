"""The runners inside a worker, and the return of the memory that they no longer need."""

import os
import time

from tensorpier.protocol.errors import Cause
from tensorpier_server.runtime.process_memory import private_bytes, return_free_pages
from tensorpier_server.targets import Runner

_TIDY_SECONDS = 1.0
# Working memory is slow to get back, so an idle runner keeps a little and a busy one much more.
_IDLE_SLACK_BYTES = 32 * 1024 * 1024
_BUSY_SLACK_BYTES = 512 * 1024 * 1024


class Runners:
    def __init__(self) -> None:
        self._by_key: dict[str, Runner] = {}
        self._used: set[str] = set()

    def add(self, key: str, runner: Runner) -> None:
        self._by_key[key] = runner
        return_free_pages()

    def remove(self, key: str) -> None:
        self._by_key.pop(key, None)
        return_free_pages()

    def use(self, key: str) -> Runner:
        runner = self._by_key.get(key)
        if runner is None:
            raise Cause.UNAVAILABLE.error("the worker is still starting, or lost the model when it restarted")
        self._used.add(key)
        return runner

    def tidy_for_ever(self) -> None:
        untidy: set[str] = set()
        floor = private_bytes(os.getpid())
        while True:
            time.sleep(_TIDY_SECONDS)
            used, self._used = self._used, set()
            untidy = (untidy | used) & self._by_key.keys()
            held = private_bytes(os.getpid())
            floor = min(floor, held)
            if held > floor + _IDLE_SLACK_BYTES and untidy - used:
                self._trim(untidy - used)
                untidy &= used
            elif held > floor + _BUSY_SLACK_BYTES and untidy:
                self._trim(untidy)
            else:
                continue
            if not untidy or held > floor + _BUSY_SLACK_BYTES:
                floor = private_bytes(os.getpid())

    def _trim(self, keys: set[str]) -> None:
        for runner in filter(None, map(self._by_key.get, keys)):
            runner.trim()
        return_free_pages()
