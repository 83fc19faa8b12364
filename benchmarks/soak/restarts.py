"""Ends the server again and again, while tenants upload and an admin replaces a model's files and rolls it back."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import tensorpier
from benchmarks import servers
from benchmarks.measuring import print_header, print_row
from benchmarks.shared_server import key_of
from benchmarks.soak import accounts, resources, wire
from benchmarks.soak.judging import CUT_OFF, FORBIDDEN, RIGHT, VERDICTS, WRONG, Judge
from tests.support import onnx_models

UPLOADS, LOADS, CALLS, RESTORED, USAGE = KINDS = (
    "uploads",
    "loads of replaced files, and rollbacks",
    "calls meanwhile",
    "calls just after a restart",
    "usage after a restart",
)
_NAMES = [f"tenant{number}" for number in range(3)]
# The operator's model, which every upload hides from its tenant.
_MODEL, _MEGABYTES = "table", 4
_IDS = {"ids": np.linspace(0, _MEGABYTES * 2**18 - 1, 64).astype(np.int64)}
_FIRST_VERSION_ONLY = json.dumps({"version_policy": {"specific": {"versions": [1]}}})
_FIRST_ANSWER = 1
_PIECES = 8
_answers = itertools.count(2)


class Expected:
    """The answers that a model may give. Each change is added as it is asked for, and settles once it is confirmed."""

    def __init__(self, answer):
        self.history, self.settled = [answer], 0

    @contextlib.contextmanager
    def changing_to(self, answer):
        self.history.append(answer)
        yield
        self.settled = len(self.history) - 1

    async def check(self, judge, kind, pier):
        since = self.settled
        found = set((await pier.infer(_MODEL, _IDS))["y"].tolist())
        is_right = len(found) == 1 and found <= set(self.history[since:])
        judge.note(kind, RIGHT if is_right else WRONG, f"{found} in place of one of {self.history[since:]}")
        return found.pop()


def _write_table(folder, answer):
    folder.mkdir(parents=True)
    built = onnx_models.weighty(_MEGABYTES, answer)
    onnx.save(built, folder / "model.onnx", save_as_external_data=True, location="weights")


class Run:
    """What must outlast each server."""

    def __init__(self, folder, random):
        self.judge, self.folder, self.random = Judge(), folder, random
        self.on_disk = next(_answers)
        self.expected = {name: Expected(self.on_disk) for name in ["admin", *_NAMES]}
        self.requests = 0
        _write_table(folder / "models" / _MODEL / "1", _FIRST_ANSWER)
        _write_table(folder / "models" / _MODEL / "2", self.on_disk)
        tables = [f'[tenants.{name}]\nkey = "{key_of(name)}"\nupload = true' for name in self.expected]
        (folder / "server.toml").write_text("\n".join(tables).replace("upload", "admin", 1))

    async def with_server(self, server, is_first):
        async with contextlib.AsyncExitStack() as stack:
            piers = {}
            for name, door in zip(self.expected, itertools.cycle(["http", "grpc"])):
                client = tensorpier.AsyncClient(f"{door}://{server.addresses[door]}", key_of(name), retries=0)
                piers[name] = await stack.enter_async_context(client)
            if is_first:
                await asyncio.gather(*(self._upload(name, piers[name]) for name in _NAMES))
            await self._check_restored(piers)
            ending = asyncio.Event()
            work = [(UPLOADS, self._upload, name, piers[name]) for name in _NAMES] + [(LOADS, self._replace, server)]
            work += [(CALLS, self.expected[name].check, self.judge, CALLS, pier) for name, pier in piers.items()]
            await asyncio.gather(self._end(server, ending), *(self._repeat(ending, *each) for each in work))

    async def _check_restored(self, piers):
        # A restart reads the operator's files again, unless the model was rolled back.
        admin = self.expected["admin"]
        unsettled = admin.history[admin.settled :]
        admin.history, admin.settled = [each if each == _FIRST_ANSWER else self.on_disk for each in unsettled], 0
        for name, pier in piers.items():
            self.expected[name] = Expected(await self.expected[name].check(self.judge, RESTORED, pier))
        requests = sum(account["requests"] for account in await piers["admin"].usage())
        self.judge.note(USAGE, RIGHT if requests > self.requests else WRONG, f"{requests} after {self.requests}")
        self.requests = requests

    async def _end(self, server, ending):
        await asyncio.sleep(self.random.uniform(1, 3))
        resources.device_worker(server.pid).kill()
        await asyncio.sleep(self.random.uniform(1, 3))
        ending.set()
        os.kill(server.pid, self.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))

    async def _repeat(self, ending, kind, act, *arguments):
        while not ending.is_set():
            try:
                await act(*arguments)
            except (tensorpier.OdlaError, OSError, EOFError) as error:
                self.judge.note(kind, CUT_OFF if ending.is_set() else FORBIDDEN, repr(error))
            await asyncio.sleep(0.02)

    async def _upload(self, name, pier):
        _write_table(folder := self.folder / "sent" / str(answer := next(_answers)), answer)
        try:
            with self.expected[name].changing_to(answer):
                await pier.upload(folder, name=_MODEL, progress=False)
        finally:
            for file in folder.iterdir():
                file.unlink()
        self.judge.note(UPLOADS, RIGHT)

    async def _replace(self, server):
        """Writes over the live weights, slowly and in place, and then loads them or rolls back."""
        self.on_disk = next(_answers)
        piece = np.full(_MEGABYTES * 2**18 // _PIECES, self.on_disk, np.float32).tobytes()
        with (self.folder / "models" / _MODEL / "2/weights").open("r+b", buffering=0) as weights:
            for _ in range(_PIECES):
                weights.write(piece)
                await asyncio.sleep(0.05)
        rolls_back = self.random.random() < 0.3
        with self.expected["admin"].changing_to(_FIRST_ANSWER if rolls_back else self.on_disk):
            await wire.load(server, key_of("admin"), _MODEL, _FIRST_VERSION_ONLY if rolls_back else None)
        self.judge.note(LOADS, RIGHT)


def run(seconds, seed):
    """Returns what went wrong."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, end, failures = Path(scratch), time.perf_counter() + seconds, []
        state = Run(folder, np.random.default_rng(seed))
        flags = "--config", folder / "server.toml", "--models", folder / "models", "--state-dir", folder / "state"
        for number in itertools.count():
            # There is no room for all of the models at once.
            with servers.tensorpier(*flags, f"--device-memory={_MEGABYTES * len(_NAMES) + 1}MiB") as server:
                if (stored := len(list(folder.glob("state/uploads/*")))) > len(_NAMES):
                    failures.append(f"{stored} uploads are on disk after a restart")
                asyncio.run(state.with_server(server, is_first=not number))
                failures += accounts.tracebacks(server)
            if number and time.perf_counter() > end:
                break
    print_header(f"Requests to {number + 1} servers in turn", "Kind", *VERDICTS)
    for kind in KINDS:
        print_row(kind, *(str(state.judge.counts[kind][verdict]) for verdict in VERDICTS))
    return failures + state.judge.failures + state.judge.unproven(KINDS)
