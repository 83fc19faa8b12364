"""Tenants' own models, from the first chunk until they are unloaded."""

import asyncio
import logging
import secrets
import time
from collections.abc import Coroutine, Mapping, Sequence
from weakref import WeakValueDictionary

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.common.tracing import fault
from tensorpier_server.registry import upload_files
from tensorpier_server.registry.config_syntax import Parsed
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.upload import Upload
from tensorpier_server.registry.upload_files import File, Store
from tensorpier_server.registry.version import ModelLoadContext
from tensorpier_server.spec.load_specs import UntrustedLoader
from tensorpier_server.tenants.tenant import Tenant

# For each tenant, finished or not. Each takes threads and memory, however small its files are.
MAX_UPLOADS = 64
_LONGEST_NAME = 128
_NAMES_OF_ROUTES = (".", "..", "stats")
_STALLED_SECONDS = 5.0

log = logging.getLogger(__name__)


class Uploads:
    """Every tenant's uploads, both those being received and those that serve."""

    def __init__(
        self, load_context: ModelLoadContext, trials: UntrustedLoader, store: Store, lease_seconds: float
    ) -> None:
        self.lease_seconds = lease_seconds
        self._load_context = load_context
        self._trials = trials
        self._store = store
        self._unfinished: dict[str, Upload] = {}  # by id
        self._finished: dict[Tenant, dict[str, Upload]] = {}  # by name
        # Trials go one at a time, so each tenant has at most one waiting.
        self._trial_turns: WeakValueDictionary[Tenant, asyncio.Lock] = WeakValueDictionary()

    def find(self, owner: Tenant, name: str) -> ModelEntry | None:
        owned = self._finished.get(owner)
        return owned[name].entry if owned and name in owned else None

    def entries(self, owner: Tenant) -> dict[str, ModelEntry]:
        return {name: upload.entry for name, upload in self._finished.get(owner, {}).items()}

    def begin(self, owner: Tenant, name: str, files: Sequence[File], config: Parsed | None = None) -> str:
        """Starts an upload, and returns its id. Its size counts against the quota from now on."""
        require_right(owner)
        if not name or len(name) > _LONGEST_NAME or "/" in name or not name.isprintable() or name in _NAMES_OF_ROUTES:
            raise Cause.BAD_REQUEST.error(
                f"{quoted(name)} cannot name a model: use 1 to {_LONGEST_NAME} printable characters, without '/', "
                f"and none of {', '.join(map(repr, _NAMES_OF_ROUTES))}"
            )
        backends = upload_files.check_files(files, has_config=config is not None)
        size = sum(file.size for file in files)
        for backend in backends:
            self._load_context.budget_for(backend).check_fits("the upload is", size)
        # An earlier attempt that was cut off would otherwise hold the quota until its lease ran out.
        for upload_id, upload in list(self._unfinished.items()):
            stalled = upload.touched_at < time.monotonic() - _STALLED_SECONDS and not upload.lock.locked()
            if stalled and upload.owner is owner and upload.entry.name == name:
                self._unfinished.pop(upload_id).discard()
        others = self.entries(owner).keys() - {name}
        if len(others) + sum(upload.owner is owner for upload in self._unfinished.values()) >= MAX_UPLOADS:
            raise Cause.OVER_QUOTA.error(f"tenant {owner.name!r} is at the limit of {MAX_UPLOADS} uploads")
        owner.take_memory("the upload", size, self._replaced_size(owner, name))
        try:
            folder = self._store.new_folder()
        except BaseException:
            owner.return_memory(size)
            raise
        upload_id = secrets.token_hex(16)
        turn = self._trial_turns.setdefault(owner, asyncio.Lock())
        self._unfinished[upload_id] = Upload(
            self._load_context,
            self._trials,
            turn,
            owner,
            ModelEntry(name),
            files,
            config,
            folder,
            size,
            [0] * len(files),
        )
        return upload_id

    async def write(self, owner: Tenant, upload_id: str, position: int, offset: int, data: bytes) -> None:
        async with self._pending(owner, upload_id).lock:
            upload = self._pending(owner, upload_id)
            if not 0 <= position < len(upload.files):
                raise Cause.BAD_REQUEST.error(f"there is no file {position}; the upload has {len(upload.files)}")
            (path, size), received, end = upload.files[position], upload.received[position], offset + len(data)
            if not 0 <= offset <= received or end > size:
                raise Cause.BAD_REQUEST.error(
                    f"bytes {offset} to {end} do not fit {quoted(path)}, of whose {size} bytes {received} have come"
                )
            await _to_the_end(asyncio.to_thread(upload_files.write_chunk, upload.folder / path, offset, data))
            upload.received[position], upload.touched_at = max(received, end), time.monotonic()

    async def finish(self, owner: Tenant, upload_id: str) -> None:
        """Loads a complete upload. Only then does it replace an earlier one of its name."""
        async with self._pending(owner, upload_id).lock:
            upload = self._pending(owner, upload_id)
            for (path, size), received in zip(upload.files, upload.received, strict=True):
                if received < size:
                    raise Cause.BAD_REQUEST.error(f"only {received} of the {size} bytes of {quoted(path)} have come")
            name = upload.entry.name
            try:
                await upload.load(replaced_size=self._replaced_size(owner, name))
                require_right(owner)
            except BaseException as failure:
                upload.discard()
                if isinstance(failure, OdlaError):
                    log.warning(
                        "an upload of tenant %r: %r", owner.name, str(failure), extra=fault("failed_load", owner)
                    )
                raise
            finally:
                del self._unfinished[upload_id]
        self.remove(owner, name)
        self._finished.setdefault(owner, {})[name] = upload
        log.info("tenant %r uploaded model %r (%d bytes)", owner.name, name, upload.size)

    async def take_whole(self, owner: Tenant, name: str, files: Mapping[str, bytes], config: Parsed) -> None:
        """Takes an upload whose files all came in one request."""
        upload_id = self.begin(owner, name, [File(path, len(data)) for path, data in files.items()], config)
        try:
            for position, data in enumerate(files.values()):
                await self.write(owner, upload_id, position, 0, data)
            await self.finish(owner, upload_id)
        finally:
            if upload_id in self._unfinished:
                self._unfinished.pop(upload_id).discard()

    async def reload(self, owner: Tenant, name: str, config: Parsed | None) -> None:
        """Reloads an upload under `config`, or else under the one that it came with."""
        upload = self._finished[owner][name]
        if config is not None:
            require_right(owner)
        async with upload.lock:
            if config is not None or upload.is_overridden:
                await upload.load(config)

    async def cancel(self, owner: Tenant, upload_id: str) -> None:
        async with self._pending(owner, upload_id, need_right=False).lock:
            self._pending(owner, upload_id, need_right=False)
            self._unfinished.pop(upload_id).discard()

    def remove(self, owner: Tenant, name: str) -> None:
        if (upload := self._finished.get(owner, {}).pop(name, None)) is not None:
            upload.discard()

    def expire(self) -> None:
        """Discard what was abandoned half-way, and all that a removed tenant left."""
        touched_before = time.monotonic() - self.lease_seconds
        for upload_id, upload in list(self._unfinished.items()):
            if (upload.owner.removed or upload.touched_at < touched_before) and not upload.lock.locked():
                self._unfinished.pop(upload_id).discard()
        for owner in [owner for owner in self._finished if owner.removed]:
            for upload in self._finished.pop(owner).values():
                upload.discard()

    def _pending(self, owner: Tenant, upload_id: str, need_right: bool = True) -> Upload:
        if need_right:
            require_right(owner)
        upload = self._unfinished.get(upload_id)
        if upload is None or upload.owner is not owner:
            raise Cause.NOT_FOUND.error(f"unknown upload {quoted(upload_id)}; it may be finished, or have expired")
        return upload

    def _replaced_size(self, owner: Tenant, name: str) -> int:
        earlier = self._finished.get(owner, {}).get(name)
        return 0 if earlier is None else earlier.size


def require_right(tenant: Tenant) -> None:
    if tenant.removed or not tenant.policy.upload:
        raise Cause.NOT_PERMITTED.error(f"tenant {tenant.name!r} may not upload models (upload)")


async def _to_the_end(work: Coroutine[None, None, None]) -> None:
    """Awaits the work even if cancelled. Otherwise a late write could change a file after it was checked."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
