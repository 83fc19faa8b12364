"""Tenants' own models, from the first chunk until they are unloaded."""

import asyncio
import dataclasses
import logging
import secrets
import shutil
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.models import upload_files
from tensorpier_server.models.description import fingerprint
from tensorpier_server.models.entry import Entry
from tensorpier_server.models.onnx_file import OnnxFile
from tensorpier_server.models.upload_files import File, Layout, Store
from tensorpier_server.models.version import Site, Version, failed_to_load
from tensorpier_server.targets import TrialHost
from tensorpier_server.tenants.tenant import Tenant

# Of one tenant, finished or not. Each takes threads and memory, however small its files are.
MAX_UPLOADS = 64
_LONGEST_NAME = 128
_NAMES_OF_ROUTES = (".", "..", "stats")
_STALLED_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Upload:
    owner: Tenant
    entry: Entry
    files: Sequence[File]
    layout: Layout
    folder: Path
    size: int  # what it counts for against the quota
    received: list[int]
    version: Version | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    touched_at: float = field(default_factory=time.monotonic)


class Uploads:
    def __init__(self, site: Site, trials: TrialHost, store: Store, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self._site = site
        self._trials = trials
        self._store = store
        self._unfinished: dict[str, _Upload] = {}  # by id
        self._finished: dict[Tenant, dict[str, _Upload]] = {}  # by name
        # Trials go one at a time, so each tenant has at most one in their line.
        self._trial_turns: WeakValueDictionary[Tenant, asyncio.Lock] = WeakValueDictionary()

    def find(self, owner: Tenant, name: str) -> Entry | None:
        owned = self._finished.get(owner)
        return owned[name].entry if owned and name in owned else None

    def entries(self, owner: Tenant) -> dict[str, Entry]:
        return {name: upload.entry for name, upload in self._finished.get(owner, {}).items()}

    def begin(self, owner: Tenant, name: str, files: Sequence[File]) -> str:
        """Returns the upload's id. Its size counts against the quota from now on."""
        _require_right(owner)
        if not name or len(name) > _LONGEST_NAME or "/" in name or not name.isprintable() or name in _NAMES_OF_ROUTES:
            raise Cause.BAD_REQUEST.error(
                f"{quoted(name)} cannot name a model: use 1 to {_LONGEST_NAME} printable characters, without '/', "
                f"and none of {', '.join(map(repr, _NAMES_OF_ROUTES))}"
            )
        layout = upload_files.check_layout(files)
        size = sum(file.size for file in files)
        self._site.budget.check_fits("the upload is", size)
        # An earlier attempt that was cut off would otherwise hold the quota until its lease ran out.
        for upload_id, upload in list(self._unfinished.items()):
            stalled = upload.touched_at < time.monotonic() - _STALLED_SECONDS and not upload.lock.locked()
            if stalled and upload.owner is owner and upload.entry.name == name:
                self._discard(self._unfinished.pop(upload_id))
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
        self._unfinished[upload_id] = _Upload(owner, Entry(name), files, layout, folder, size, [0] * len(files))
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
        """Load it, and only then let it replace an earlier upload of its name."""
        async with self._pending(owner, upload_id).lock:
            upload = self._pending(owner, upload_id)
            for (path, size), received in zip(upload.files, upload.received, strict=True):
                if received < size:
                    raise Cause.BAD_REQUEST.error(f"only {received} of the {size} bytes of {quoted(path)} have come")
            name = upload.entry.name
            try:
                await self._load(upload)
                _require_right(owner)
            except BaseException as failure:
                self._discard(upload)
                if not isinstance(failure, Exception):
                    raise
                error = failed_to_load(f"model {name!r}", failure)
                raise error.cause.error(str(error).replace(f"{upload.folder}/", "")) from None
            finally:
                del self._unfinished[upload_id]
        self.remove(owner, name)
        self._finished.setdefault(owner, {})[name] = upload
        log.info("tenant %r uploaded model %r (%d bytes)", owner.name, name, upload.size)

    async def cancel(self, owner: Tenant, upload_id: str) -> None:
        async with self._pending(owner, upload_id, need_right=False).lock:
            self._pending(owner, upload_id, need_right=False)
            self._discard(self._unfinished.pop(upload_id))

    def remove(self, owner: Tenant, name: str) -> None:
        if (upload := self._finished.get(owner, {}).pop(name, None)) is not None:
            self._discard(upload)

    def expire(self) -> None:
        """Discard what was abandoned half-way, and all that a removed tenant left."""
        touched_before = time.monotonic() - self.lease_seconds
        for upload_id, upload in list(self._unfinished.items()):
            if (upload.owner.removed or upload.touched_at < touched_before) and not upload.lock.locked():
                self._discard(self._unfinished.pop(upload_id))
        for owner in [owner for owner in self._finished if owner.removed]:
            for upload in self._finished.pop(owner).values():
                self._discard(upload)

    async def _load(self, upload: _Upload) -> None:
        entry, (model, number, weights) = upload.entry, upload.layout
        for path, size in upload.files:
            if not size:
                upload_files.write_chunk(upload.folder / path, 0, b"")
        declared = await asyncio.to_thread(upload_files.read_config, upload.folder)
        file = OnnxFile(upload.folder / model, fingerprint(upload.folder / model), upload.size, weights)
        async with self._trial_turns.setdefault(upload.owner, asyncio.Lock()):
            size = await self._trials.try_out(file, upload.size)
        if size > upload.size:
            replacing = self._replaced_size(upload.owner, entry.name)
            upload.owner.take_memory("beyond its files, the loaded model", size - upload.size, replacing)
            upload.size, file = size, dataclasses.replace(file, size=size)
        upload.version = Version(self._site, entry.name, number, file, declared, entry.counters[number])
        await upload.version.load()
        entry.serving = {number: upload.version}

    def _pending(self, owner: Tenant, upload_id: str, need_right: bool = True) -> _Upload:
        if need_right:
            _require_right(owner)
        upload = self._unfinished.get(upload_id)
        if upload is None or upload.owner is not owner:
            raise Cause.NOT_FOUND.error(f"unknown upload {quoted(upload_id)}; it may be finished, or have expired")
        return upload

    def _replaced_size(self, owner: Tenant, name: str) -> int:
        earlier = self._finished.get(owner, {}).get(name)
        return 0 if earlier is None else earlier.size

    def _discard(self, upload: _Upload) -> None:
        def release() -> None:
            upload.owner.return_memory(upload.size)
            asyncio.get_running_loop().run_in_executor(None, partial(shutil.rmtree, upload.folder, ignore_errors=True))

        if upload.version is None:
            release()
        else:
            upload.version.retire(release)


def _require_right(tenant: Tenant) -> None:
    if tenant.removed or not tenant.rights.upload:
        raise Cause.NOT_PERMITTED.error(f"tenant {tenant.name!r} may not upload models (upload)")


async def _to_the_end(work: Coroutine[None, None, None]) -> None:
    """Outlasts a cancellation, or a late write could change a file after it was checked."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
