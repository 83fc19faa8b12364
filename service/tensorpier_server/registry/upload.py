"""One uploaded model, from its trial load to the removal of its files."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.running_time import running_time
from tensorpier_server.registry import upload_files
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.lfs import refuse_pointer
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.model_version import ModelVersion, spec_for
from tensorpier_server.registry.snapshots import Snapshot
from tensorpier_server.registry.upload_files import File, Layout
from tensorpier_server.registry.version import ModelLoadContext, Version, failed_to_load
from tensorpier_server.spec.backends import backend_for
from tensorpier_server.spec.load_specs import ModelFile, UntrustedLoader
from tensorpier_server.tenants.tenant import Tenant


class Tried(NamedTuple):
    """A config under which an upload has passed its trial, and the memory that each version took there."""

    override: str | None  # the JSON of a later load, in place of the config that it came with
    sizes: dict[int, int]


@dataclass(eq=False)
class Upload:
    """A tenant's uploaded model: its files, its share of the tenant's quota, and its loaded versions."""

    load_context: ModelLoadContext
    trials: UntrustedLoader
    trial_turn: asyncio.Lock  # shared by all of its owner's uploads
    owner: Tenant
    entry: ModelEntry
    files: Sequence[File]
    config: str | None  # the JSON that came in place of a config.pbtxt
    folder: Path
    size: int  # what it counts for against the quota
    received: list[int]
    override: str | None = None  # as in `Tried`
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    touched_at: float = field(default_factory=running_time)
    _layouts: dict[int, Layout] = field(default_factory=dict)
    _references: int = 1  # one until it is discarded, and one for each load and each live version
    _discarded: bool = False

    async def load(
        self,
        tried: Tried,
        commit: "Callable[[Upload, Tried, Callable[[], None]], Awaitable[None]]",
        replaced_size: int = 0,
        only_if_free: bool = False,
    ) -> None:
        """Loads all of its versions or none. A version that is not among `tried.sizes` is tried out first.

        `commit` saves the result, and then makes the call that lets them replace those that were serving.
        """
        if self._discarded:
            raise Cause.NOT_FOUND.error(f"model {self.entry.name!r} was unloaded or replaced meanwhile")
        loaded: dict[str, Version] = {}

        def switch() -> None:
            nonlocal loaded
            loaded, self.entry.serving = self.entry.serving, loaded
            self.override, self.entry.failures = tried.override, {}

        self._references += 1
        try:
            json = self.config if tried.override is None else tried.override
            config = await asyncio.to_thread(self._read_config, json)
            config.log_ignored(self.entry.name)
            snapshots = await self._try_out(config, tried.sizes, replaced_size)
            for number, snapshot in snapshots.items():
                counters = self.entry.counters[str(number)]
                version = ModelVersion(self.load_context, self.entry.name, str(number), snapshot, counters)
                loaded[version.number] = version
                self._references += 1
                await version.load(only_if_free)
            sizes = {int(number): version.size for number, version in loaded.items()}
            self._charge(sizes, replaced_size, is_restore=only_if_free)
            await commit(self, tried._replace(sizes={n: each.file.size for n, each in snapshots.items()}), switch)
        except Exception as failure:
            raise self._explained(failure) from None
        finally:
            self._retire(loaded.values())
            self._unpin()

    def discard(self) -> None:
        """Stops serving it. Its files and quota are released once the accepted requests have finished."""
        self._discarded = True
        self._retire(self.entry.serving.values())
        self._unpin()

    def require_wanted(self) -> None:
        if self._discarded:
            raise Cause.NOT_FOUND.error("it was unloaded or replaced meanwhile")

    def _explained(self, failure: Exception) -> OdlaError:
        error = failed_to_load(f"model {self.entry.name!r}", failure)
        return error.cause.error(str(error).replace(f"{self.folder}/", ""))

    def _read_config(self, json: str | None) -> ModelConfig:
        for path, size in self.files:
            if not size:
                upload_files.write_chunk(self.folder / path, 0, b"")
            elif not (file := self.folder / path).is_file() or file.stat().st_size != size:
                raise Cause.OUT_OF_SERVICE.error(f"its file {path} is damaged on the server's disk; upload it again")
            refuse_pointer(self.folder / path)
        config = upload_files.read_config(self.folder, json)
        if not self._layouts:
            # By the config that it came with, since a later one need not name the same files.
            first = config if json == self.config else upload_files.read_config(self.folder, self.config)
            named = {path.relative_to(self.folder).as_posix() for path in first.named_files(self.folder)}
            self._layouts = upload_files.lay_out(self.files, named)
        return config

    async def _try_out(self, config: ModelConfig, known: dict[int, int], replaced_size: int) -> dict[int, Snapshot]:
        """Loads each version in a trial worker, and charges the quota for what it takes there beyond its files."""
        snapshots: dict[int, Snapshot] = {}
        for number in config.serves(list(self._layouts)):
            if number not in self._layouts:
                raise Cause.BAD_REQUEST.error(f"its version_policy names version {number}, which was not uploaded")
            model, weights, size = self._layouts[number]
            path = self.folder / model
            file = ModelFile(backend_for(path), path, size, weights)
            if (taken := known.get(number)) is None:
                on_host = await self.load_context.fallback_for(file.backend) is not None
                spec = spec_for(self.load_context, f"a trial of model {self.entry.name!r}", Snapshot(file, config))
                async with self.trial_turn:
                    taken = await self.trials.try_out(spec, size, on_host)
            snapshots[number] = Snapshot(file._replace(size=taken), config)
            self._charge({number: each.file.size for number, each in snapshots.items()}, replaced_size)
        return snapshots

    def _charge(self, sizes: dict[int, int], replaced_size: int, is_restore: bool = False) -> None:
        """Counts versions that take these sizes against the quota. What a restart restores was accepted before."""
        beyond = sum(size - self._layouts[number].size for number, size in sizes.items())
        if (more := sum(file.size for file in self.files) + beyond - self.size) <= 0:
            return
        if is_restore:
            self.owner.memory_bytes += more
        else:
            self.owner.take_memory("beyond its files, the loaded model", more, replaced_size)
        self.size += more

    def _retire(self, versions: Iterable[Version]) -> None:
        for version in versions:
            version.retire(self._unpin)

    def _unpin(self) -> None:
        self._references -= 1
        if not self._references:
            self.owner.return_memory(self.size)
            asyncio.get_running_loop().run_in_executor(None, partial(shutil.rmtree, self.folder, ignore_errors=True))
