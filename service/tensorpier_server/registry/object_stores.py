"""Local copies of models in `s3://` and `gs://` buckets, which are read through fsspec. All of it blocks."""

import logging
import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.common.store_urls import StoreUrl

_LIST_SECONDS = 10.0
_CHUNK_BYTES = 32 * 1024 * 1024
_CHUNK_SECONDS = 120.0
# A store that has just failed to answer is not asked again, or each of many models would wait its own turn.
_REST_SECONDS = 3.0
_PASSES = 4
_LONGEST_NAME_BYTES = 255
_VERSION_FIELDS = ("ETag", "LastModified", "generation", "md5Hash", "updated")

log = logging.getLogger(__name__)


class _Object(NamedTuple):
    size: int
    version: tuple[str, ...]


class Bucket:
    """One bucket, and the copy of those parts of it that were asked for. A key has the same path in both."""

    def __init__(self, url: StoreUrl, parent: Callable[[], Path]) -> None:
        self._url = url
        self._parent = parent
        self._file_system: Any = None
        self._copied: dict[str, _Object] = {}
        self._outage: tuple[float, str] = (0.0, "")
        self._skipped: set[str] = set()
        self._connecting = threading.Lock()
        self._copying: dict[str, threading.Lock] = defaultdict(threading.Lock)

    @cached_property
    def _home(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="bucket-", dir=self._parent()))

    def local(self, key: str) -> Path:
        return self._home / self._url.bucket / key

    def children(self, key: str) -> dict[str, bool]:
        """The names directly under a key, each with whether it is a folder."""
        with self._reading(key):
            try:
                listed = self._call("ls", key, detail=True)
            except FileNotFoundError:
                self._call("ls", "")  # a folder with nothing in it does not exist, but its bucket must
                return {}
        children: dict[str, bool] = {}
        for found, is_folder, _ in self._usable(key, listed):
            if found != key:
                name = found.rpartition("/")[2]
                children[name] = is_folder or children.get(name, False)
        return children

    def copy(self, key: str) -> Path:
        """Brings the copy of an object, or of all that a folder holds, in line with the store."""
        with self._copying[key], self._reading(key):
            objects, folders = self._tree(key)
            for _ in range(_PASSES):
                self._remove_all_but(key, objects, folders)
                for folder in folders:
                    self.local(folder).mkdir(parents=True, exist_ok=True)
                stale = [each for each in objects if not self._is_current(each, objects[each])]
                if not stale:
                    return self.local(key)
                for each in stale:
                    self._download(each, objects[each])
                objects, folders = self._tree(key)  # an object may have been replaced between two chunks
        raise Cause.UNAVAILABLE.error(f"{self._url._replace(key=key)} is still being written")

    def discard(self, key: str) -> None:
        with self._copying[key]:
            self._remove_all_but(key, {}, set())

    def _is_current(self, key: str, stored: _Object) -> bool:
        return self._copied.get(key) == stored and self.local(key).is_file()

    def _tree(self, key: str) -> tuple[dict[str, _Object], set[str]]:
        """The objects at or under a key, and the folders, which may be implied or have marker objects."""
        listed = list(self._usable(key, self._call("find", key, detail=True, withdirs=True).values()))
        folders = {found for found, is_folder, _ in listed if is_folder}
        folders |= {str(parent) for found, _, _ in listed for parent in Path(found).parents if parent.name}
        return {found: stored for found, _, stored in listed if found not in folders}, folders

    def _usable(self, key: str, listed: Any) -> Iterator[tuple[str, bool, _Object]]:
        """A key is any text, so those that would not stay in their folder as a path are left out."""
        for entry in listed:
            found = entry["name"].partition("/")[2].removesuffix("/")
            if not found or (key and found != key and not found.startswith(f"{key}/")):
                continue
            if all(map(_is_file_name, found.split("/"))):
                is_folder = entry["type"] == "directory" or entry["name"].endswith("/")
                version = tuple(str(entry.get(field)) for field in _VERSION_FIELDS)
                yield found, is_folder, _Object(int(entry.get("size") or 0), version)
            elif found not in self._skipped:
                self._skipped.add(found)
                log.warning("%s: the key %s cannot be a path, and is skipped", self._url, quoted(found, 300))

    def _remove_all_but(self, key: str, objects: dict[str, _Object], folders: set[str]) -> None:
        root, top = self.local(""), self.local(key)
        for path in [top, *top.rglob("*")]:
            found = str(path.relative_to(root))
            if path.is_dir() and found not in folders and path != root:
                shutil.rmtree(path)
            elif path.is_file() and found not in objects:
                path.unlink()

    def _download(self, key: str, stored: _Object) -> None:
        if shutil.disk_usage(self._home).free < stored.size:
            raise Cause.UNAVAILABLE.error(f"state_dir has no room for the {stored.size} bytes of {quoted(key, 300)}")
        self.local(key).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._home) as arriving:
            with (partial := Path(arriving, "object")).open("wb") as file:
                # In chunks, so that a stalled transfer is noticed however large the object is.
                for start in range(0, stored.size, _CHUNK_BYTES):
                    end = min(start + _CHUNK_BYTES, stored.size)
                    file.write(self._call("cat_file", key, _CHUNK_SECONDS, start=start, end=end))
            partial.replace(self.local(key))
        self._copied[key] = stored

    def _call(self, method: str, key: str, seconds: float = _LIST_SECONDS, **options: Any) -> Any:
        with self._connecting:
            if self._file_system is None:
                self._file_system = _connect(self._url, anonymous=False)
        path = f"{self._url.bucket}/{key}".removesuffix("/")
        try:
            return getattr(self._file_system, method)(path, timeout=seconds, **options)
        except Exception as failure:
            if type(failure).__name__ != "NoCredentialsError":
                raise
        self._file_system = _connect(self._url, anonymous=True)  # the bucket may be public
        return getattr(self._file_system, method)(path, timeout=seconds, **options)

    @contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        """Clients read these errors, so they leave out the libraries' text, which may quote a signed request."""
        prefix = f"cannot read {self._url._replace(key=key)}"
        if time.monotonic() < self._outage[0]:
            raise Cause.UNAVAILABLE.error(f"{prefix}: {self._outage[1]}")
        try:
            yield
        except OdlaError:
            raise
        except FileNotFoundError:
            raise Cause.NOT_FOUND.error(f"{prefix}: there is no such bucket or object") from None
        except Exception as failure:  # each library has its own, and so has its HTTP client
            self._file_system = None  # credentials may have arrived by the next try
            if _is_refusal(failure):
                raise Cause.OUT_OF_SERVICE.error(
                    f"{prefix}: access is denied; check the server's credentials"
                ) from None
            number = getattr(failure, "errno", None)
            reason = os.strerror(number) if isinstance(number, int) and number > 0 else type(failure).__name__
            self._outage = time.monotonic() + _REST_SECONDS, f"the transfer failed ({reason})"
            raise Cause.UNAVAILABLE.error(f"{prefix}: {self._outage[1]}") from None


def _is_file_name(name: str) -> bool:
    return name not in ("", ".", "..") and name.isprintable() and len(name.encode()) <= _LONGEST_NAME_BYTES


def _is_refusal(failure: Exception) -> bool:
    """gcsfs gives a 401 a `code`, and a 403 only a text."""
    forbidden = isinstance(failure, OSError) and str(failure).startswith("Forbidden")
    return forbidden or isinstance(failure, PermissionError) or getattr(failure, "code", None) == 401


def _connect(url: StoreUrl, anonymous: bool) -> Any:
    """The libraries are optional, and slow to import."""
    for name in ("s3fs", "aiobotocore", "botocore", "gcsfs", "google.auth"):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # they log each retry, with its request
    fresh = {"use_listings_cache": False, "skip_instance_cache": True}
    if url.scheme == "s3":
        from s3fs import S3FileSystem

        retries = {"retries": {"total_max_attempts": 2}}
        return S3FileSystem(anon=anonymous, endpoint_url=url.endpoint or None, config_kwargs=retries, **fresh)
    # The package's default class also calls Google's control API, wherever the bucket is.
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem(token="anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None, **fresh)
