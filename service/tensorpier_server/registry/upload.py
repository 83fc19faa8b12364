"""One uploaded model, from its trial load to the removal of its files."""

import asyncio
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tensorpier.protocol.errors import Cause
from tensorpier_server.registry import upload_files
from tensorpier_server.registry.config_syntax import Parsed
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.upload_files import File, Layout
from tensorpier_server.registry.version import ModelLoadContext, Version, failed_to_load, spec_for
from tensorpier_server.spec.backends import backend_for
from tensorpier_server.spec.description import fingerprint
from tensorpier_server.spec.load_specs import ModelFile, UntrustedLoader
from tensorpier_server.tenants.tenant import Tenant


@dataclass(eq=False)
class Upload:
    """A tenant's uploaded model: its files, its share of the tenant's quota, and its loaded versions."""

    load_context: ModelLoadContext
    trials: UntrustedLoader
    trial_turn: asyncio.Lock  # shared by all of its owner's uploads
    owner: Tenant
    entry: ModelEntry
    files: Sequence[File]
    config: Parsed | None  # what came in place of a config.pbtxt
    folder: Path
    size: int  # what it counts for against the quota
    received: list[int]
    is_overridden: bool = False  # it serves under another config than the one that it came with
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    touched_at: float = field(default_factory=time.monotonic)
    _layouts: dict[int, Layout] = field(default_factory=dict)
    _references: int = 1  # references: one until it is discarded, and one for each load and each live version
    _discarded: bool = False

    async def load(self, override: Parsed | None = None, replaced_size: int = 0) -> None:
        """Loads all of its versions or none. Only then do they replace those that were serving."""
        if self._discarded:
            raise Cause.NOT_FOUND.error(f"model {self.entry.name!r} was unloaded or replaced meanwhile")
        loaded: dict[str, Version] = {}
        self._references += 1
        try:
            config = await asyncio.to_thread(self._read_config, override or self.config)
            config.log_ignored(self.entry.name)
            for number, file in (await self._try_out(config, replaced_size)).items():
                counters = self.entry.counters[number]
                loaded[number] = Version(self.load_context, self.entry.name, number, file, config, counters)
                self._references += 1
                await loaded[number].load()
            if self._discarded:
                raise Cause.NOT_FOUND.error("it was unloaded or replaced meanwhile")
            loaded, self.entry.serving = self.entry.serving, loaded
            self.is_overridden = override is not None
        except Exception as failure:
            error = failed_to_load(f"model {self.entry.name!r}", failure)
            raise error.cause.error(str(error).replace(f"{self.folder}/", "")) from None
        finally:
            self._retire(loaded.values())
            self._unpin()

    def discard(self) -> None:
        """Stops serving it. Its files and quota are released once the accepted requests have finished."""
        self._discarded = True
        self._retire(self.entry.serving.values())
        self._unpin()

    def _read_config(self, parsed: Parsed | None) -> ModelConfig:
        for path, size in self.files:
            if not size:
                upload_files.write_chunk(self.folder / path, 0, b"")
        config = upload_files.read_config(self.folder, parsed)
        if not self._layouts:
            named = {path.relative_to(self.folder).as_posix() for path in config.named_files(self.folder)}
            self._layouts = upload_files.lay_out(self.files, named)
        return config

    async def _try_out(self, config: ModelConfig, replaced_size: int) -> dict[str, ModelFile]:
        """Loads each version in a trial worker, and charges the quota for what it takes there beyond its files."""
        files, needed = {}, sum(file.size for file in self.files)
        for number in config.serves(list(self._layouts)):
            if number not in self._layouts:
                raise Cause.BAD_REQUEST.error(f"its version_policy names version {number}, which was not uploaded")
            model, weights, size = self._layouts[number]
            path = self.folder / model
            file = ModelFile(backend_for(path), path, fingerprint(path), size, weights)
            on_host = await self.load_context.fallback_for(file.backend) is not None
            spec = spec_for(self.load_context, f"a trial of model {self.entry.name!r}", file, config)
            async with self.trial_turn:
                taken = await self.trials.try_out(spec, size, on_host)
            files[str(number)], needed = file._replace(size=taken), needed + taken - size
            if needed > self.size:
                self.owner.take_memory("beyond its files, the loaded model", needed - self.size, replaced_size)
                self.size = needed
        return files

    def _retire(self, versions: Iterable[Version]) -> None:
        for version in versions:
            version.retire(self._unpin)

    def _unpin(self) -> None:
        self._references -= 1
        if not self._references:
            self.owner.return_memory(self.size)
            asyncio.get_running_loop().run_in_executor(None, partial(shutil.rmtree, self.folder, ignore_errors=True))
