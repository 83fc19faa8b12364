"""Tenants' own models, from the first chunk until they are unloaded."""

import asyncio
import contextlib
import logging
import secrets
import tempfile
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.leased_uploads import is_leased_name
from tensorpier_server.common.running_time import running_time
from tensorpier_server.common.tracing import fault
from tensorpier_server.registry import upload_files
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.upload import Tried, Upload
from tensorpier_server.registry.upload_files import File
from tensorpier_server.registry.version import ModelLoadContext
from tensorpier_server.spec.load_specs import UntrustedLoader
from tensorpier_server.store.database import UploadRecord
from tensorpier_server.store.state_dir import StateDir
from tensorpier_server.tenants.tenant import Tenant

# For each tenant, finished or not. Each takes threads and memory, however small its files are.
MAX_UPLOADS = 64
_LONGEST_NAME = 128
_NAMES_OF_ROUTES = (".", "..", "stats")
_STALLED_SECONDS = 5.0
_PARALLEL_RESTORES = 4

log = logging.getLogger(__name__)


class Uploads:
    """Every tenant's uploads, both those being received and those that serve. The latter outlast a restart.

    One with a leased name does not: it is never saved, and goes when it is neither used nor renewed.
    """

    def __init__(
        self,
        load_context: ModelLoadContext,
        trials: UntrustedLoader,
        tried_with: str,
        state: StateDir,
        lease_seconds: float,
    ) -> None:
        """`tried_with` names the software and devices of `trials`. A stored upload is tried again if they change."""
        self.lease_seconds = lease_seconds
        self.dormant = state.database.uploads()  # by tenant and name: those of tenants that are not configured
        self._load_context = load_context
        self._trials = trials
        self._tried_with = tried_with
        self._state = state
        self._saving = asyncio.Lock()  # keeps `_finished` and the database alike
        self._restore_slots = asyncio.Semaphore(_PARALLEL_RESTORES)
        self._unfinished: dict[str, Upload] = {}  # by id
        self._finished: dict[Tenant, dict[str, Upload]] = {}  # by name
        # Trials go one at a time, so each tenant has at most one waiting.
        self._trial_turns: WeakValueDictionary[Tenant, asyncio.Lock] = WeakValueDictionary()

    def find(self, owner: Tenant, name: str) -> ModelEntry | None:
        owned = self._finished.get(owner)
        return owned[name].entry if owned and name in owned else None

    def entries(self, owner: Tenant) -> dict[str, ModelEntry]:
        return {name: upload.entry for name, upload in self._finished.get(owner, {}).items()}

    def renew(self, owner: Tenant, names: Iterable[str]) -> list[str]:
        """Returns the names that are not of the owner's leased uploads."""
        owned, gone = self._finished.get(owner, {}), []
        for name in names:
            if name in owned and is_leased_name(name):
                owned[name].touched_at = running_time()
            else:
                gone.append(name)
        return gone

    def restore(self, tenants: Iterable[Tenant]) -> list[asyncio.Task[None]]:
        """Gives these tenants their stored uploads at once, whatever their quotas, and starts loading those."""
        owners, loads = {tenant.name: tenant for tenant in tenants}, []
        for tenant, name in [key for key in self.dormant if key[0] in owners]:
            record, owner = self.dormant.pop((tenant, name)), owners[tenant]
            files = [File(*each) for each in record.files]
            upload = self._new(owner, name, files, record.config, self._state.resolve(record.folder), record.size)
            upload.override = record.override
            owner.memory_bytes += record.size
            self._finished.setdefault(owner, {})[name] = upload
            tried = Tried(record.override, record.sizes if record.tried_with == self._tried_with else {})
            loads.append(load := asyncio.create_task(self._load_stored(upload, tried)))
            upload.entry.changes.add(load)
            load.add_done_callback(upload.entry.changes.discard)
        return loads

    def begin(self, owner: Tenant, name: str, files: Sequence[File], config: str | None = None) -> str:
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
            stalled = upload.touched_at < running_time() - _STALLED_SECONDS and not upload.lock.locked()
            if stalled and upload.owner is owner and upload.entry.name == name:
                self._unfinished.pop(upload_id).discard()
        others = self.entries(owner).keys() - {name}
        if len(others) + sum(upload.owner is owner for upload in self._unfinished.values()) >= MAX_UPLOADS:
            raise Cause.OVER_QUOTA.error(f"tenant {owner.name!r} is at the limit of {MAX_UPLOADS} uploads")
        owner.take_memory("the upload", size, self._replaced_size(owner, name))
        try:
            folder = Path(tempfile.mkdtemp(dir=self._state.uploads_folder()))
        except OSError as failure:
            owner.return_memory(size)
            raise Cause.OUT_OF_SERVICE.error(f"uploads cannot be stored: {failure.strerror} (state_dir)") from None
        upload_id = secrets.token_hex(16)
        self._unfinished[upload_id] = self._new(owner, name, files, config, folder, size)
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
            upload.received[position], upload.touched_at = max(received, end), running_time()

    async def finish(self, owner: Tenant, upload_id: str) -> None:
        """Loads a complete upload. Only then does it replace an earlier one of its name."""
        async with self._pending(owner, upload_id).lock:
            upload = self._pending(owner, upload_id)
            for (path, size), received in zip(upload.files, upload.received, strict=True):
                if received < size:
                    raise Cause.BAD_REQUEST.error(f"only {received} of the {size} bytes of {quoted(path)} have come")
            name = upload.entry.name
            try:
                commit = partial(self._commit, True)
                await upload.load(Tried(None, {}), commit, self._replaced_size(owner, name))
            except BaseException as failure:
                if self.find(owner, name) is not upload.entry:  # a call can be cancelled just after its commit
                    upload.discard()
                if isinstance(failure, OdlaError):
                    log.warning(
                        "an upload of tenant %r: %r", owner.name, str(failure), extra=fault("failed_load", owner)
                    )
                raise
            finally:
                del self._unfinished[upload_id]
        log.info("tenant %r uploaded model %r (%d bytes)", owner.name, name, upload.size)

    async def take_whole(self, owner: Tenant, name: str, files: Mapping[str, bytes], config: str) -> None:
        """Takes an upload whose files all came in one request."""
        upload_id = self.begin(owner, name, [File(path, len(data)) for path, data in files.items()], config)
        try:
            for position, data in enumerate(files.values()):
                await self.write(owner, upload_id, position, 0, data)
            await self.finish(owner, upload_id)
        finally:
            if upload_id in self._unfinished:
                self._unfinished.pop(upload_id).discard()

    async def reload(self, owner: Tenant, name: str, config: str | None) -> None:
        """Reloads an upload under `config`, or else under the one that it came with."""
        upload = self._finished[owner][name]
        if config is not None:
            require_right(owner)
        async with upload.lock:
            if config is not None or upload.override is not None or not upload.entry.serving:
                await upload.load(Tried(config, {}), partial(self._commit, False))

    async def cancel(self, owner: Tenant, upload_id: str) -> None:
        async with self._pending(owner, upload_id, need_right=False).lock:
            self._pending(owner, upload_id, need_right=False)
            self._unfinished.pop(upload_id).discard()

    async def remove(self, owner: Tenant, name: str) -> None:
        async def delete() -> None:
            async with self._saving:
                if name in self._finished.get(owner, {}):
                    if not is_leased_name(name):
                        await self._state.database.delete_upload(owner.name, name)
                    self._finished[owner].pop(name).discard()

        await _to_the_end(delete())

    async def expire(self) -> None:
        """Discard what was abandoned half-way or has outlived its lease, and all that a removed tenant left."""
        touched_before = running_time() - self.lease_seconds
        for upload_id, upload in list(self._unfinished.items()):
            if (upload.owner.removed or upload.touched_at < touched_before) and not upload.lock.locked():
                self._unfinished.pop(upload_id).discard()
        for owned in self._finished.values():
            for name, upload in list(owned.items()):
                if upload.touched_at < touched_before and is_leased_name(name):
                    owned.pop(name).discard()
        for owner in [owner for owner in self._finished if owner.removed]:
            with contextlib.suppress(OdlaError):  # the next sweep tries again
                for name in list(self._finished.get(owner, ())):
                    await self.remove(owner, name)
                self._finished.pop(owner, None)

    def _new(
        self, owner: Tenant, name: str, files: Sequence[File], config: str | None, folder: Path, size: int
    ) -> Upload:
        turn, entry = self._trial_turns.setdefault(owner, asyncio.Lock()), ModelEntry(name)
        received = [0] * len(files)
        return Upload(self._load_context, self._trials, turn, owner, entry, files, config, folder, size, received)

    async def _load_stored(self, upload: Upload, tried: Tried) -> None:
        """One that fails keeps its name, so that its requests never reach the operator's model of that name."""

        async def commit(upload: Upload, now_tried: Tried, switch: Callable[[], None]) -> None:
            if now_tried != tried:
                with contextlib.suppress(OdlaError):  # it is then tried again at the next start
                    await self._commit(False, upload, now_tried, lambda: None)
            upload.require_wanted()
            switch()

        async with upload.lock, self._restore_slots:
            try:
                await upload.load(tried, commit, only_if_free=True)
            except OdlaError as error:
                upload.entry.failures = {"": error}
                noted = fault("failed_load", upload.owner)
                log.error("a stored upload of tenant %r: %r", upload.owner.name, str(error), extra=noted)

    async def _commit(self, is_new: bool, upload: Upload, tried: Tried, switch: Callable[[], None]) -> None:
        """Saves a loaded upload, and then lets it serve in the place of any other of its name."""
        owner, name, folder = upload.owner, upload.entry.name, self._state.relative(upload.folder)
        files, is_kept = [(path, size) for path, size in upload.files], not is_leased_name(name)
        record = UploadRecord(folder, files, upload.size, upload.config, tried.override, self._tried_with, tried.sizes)

        async def save() -> None:
            async with self._saving:
                upload.require_wanted()
                if is_new:
                    require_right(owner)
                if is_kept:
                    await self._state.database.save_upload(owner.name, name, record)
                switch()
                upload.touched_at = running_time()
                owned = self._finished.setdefault(owner, {})
                if (earlier := owned.get(name)) is not None and earlier is not upload:
                    earlier.discard()
                owned[name] = upload

        if is_new and is_kept and self._state.path is not None:
            await asyncio.to_thread(upload_files.make_durable, upload.folder)
        await _to_the_end(save())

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
    """Awaits the work even if cancelled. Otherwise a late write could change what has been checked since."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
