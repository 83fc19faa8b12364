"""The operator's models in object storage: which there are, and their local copies. All of it blocks."""

import contextlib
import logging
import posixpath
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.store_urls import StoreUrl
from tensorpier_server.registry.model_names import model_name
from tensorpier_server.registry.object_stores import Bucket
from tensorpier_server.spec.backends import backend_for

_FAILED_STORE_SECONDS = 1.0

log = logging.getLogger(__name__)


class _Place(NamedTuple):
    bucket: Bucket
    key: str


class StoredModels:
    """Lists repositories in buckets, and downloads a model when it loads. In an outage the last listing stands."""

    def __init__(
        self,
        repositories: Sequence[StoreUrl],
        named: Mapping[str, StoreUrl],
        parent: Callable[[], Path],
        earlier: "StoredModels | None" = None,
    ) -> None:
        """`parent` gives the folder that holds the copies. Those of `earlier`, and its listings, are taken over."""
        self.failures: dict[StoreUrl, str] = {url: f"{url} has not been listed yet" for url in repositories}
        buckets = {url: Bucket(url._replace(key=""), parent) for url in (*repositories, *named.values())}
        self._buckets: dict[StoreUrl, Bucket] = buckets
        if earlier is not None:
            buckets |= earlier._buckets
        self._repositories = {url: buckets[url] for url in repositories}
        self._named = {name: _Place(buckets[url], url.key) for name, url in named.items()}
        self._listings: dict[StoreUrl, list[tuple[str, _Place]]] = {url: [] for url in repositories}
        self._copied: set[_Place] = set()
        self._failing: set[StoreUrl] = set()
        self._under_way: dict[StoreUrl, Future[None]] = {}
        self._threads = ThreadPoolExecutor(thread_name_prefix="list-bucket")
        if earlier is not None:
            self._copied = earlier._copied
            for url in repositories:
                if url not in earlier._listings:
                    self._update(url)
                elif url not in earlier.failures or earlier._listings[url]:
                    self._listings[url] = earlier._listings[url]
                    self.failures.pop(url, None)

    def list_again(self) -> None:
        """A store that failed last time is waited for only briefly, or its outage would hold up every index."""
        for url in self._repositories:
            if url not in self._under_way or self._under_way[url].done():
                self._under_way[url] = self._threads.submit(self._update, url)
        give_up_at = time.monotonic() + _FAILED_STORE_SECONDS
        for url, listing in self._under_way.items():
            with contextlib.suppress(TimeoutError):
                listing.result(max(give_up_at - time.monotonic(), 0) if url in self._failing else None)

    def _update(self, url: StoreUrl) -> None:
        try:
            listing = list(self._list(url, self._repositories[url]))
        except OdlaError as error:
            if self.failures.get(url) != str(error):
                log.error("%s", error)
            self.failures[url] = str(error)
            self._failing.add(url)
            return
        if not listing and url in self.failures:
            log.warning("%s holds no models", url)
        self._listings[url] = listing
        self._failing.discard(url)
        self.failures.pop(url, None)

    def names(self) -> set[str]:
        return {name for listing in self._listings.values() for name, _ in listing}

    def paths(self, name: str) -> list[Path]:
        return [bucket.local(key) for bucket, key in self._places(name)]

    def fetch(self, name: str, refresh: bool) -> None:
        """Downloads what has changed, if `refresh` or if the model has no whole copy yet."""
        for place in self._places(name):
            if refresh or place not in self._copied:
                self._copied.discard(place)
                self._copy(place)
                self._copied.add(place)

    def _places(self, name: str) -> list[_Place]:
        if name in self._named:
            return [self._named[name]]
        return [place for listing in self._listings.values() for each, place in listing if each == name]

    def _list(self, url: StoreUrl, bucket: Bucket) -> Iterator[tuple[str, _Place]]:
        children = {url.child(name): is_folder for name, is_folder in bucket.children(url.key).items()}
        for _, place in self._listings[url]:
            if place.key not in children:
                self._copied.discard(place)
                bucket.discard(place.key)
        for key, is_folder in sorted(children.items()):
            if key.endswith(".py") and not is_folder:  # only its text tells a model from a helper
                bucket.copy(key)
            # A .pt file may be a mere checkpoint, but is too large to download for a listing.
            by_name = key.removesuffix(".pt") + ".pt2" if key.endswith(".pt") and not is_folder else key
            if name := model_name(str(bucket.local(by_name)), is_folder):
                yield name, _Place(bucket, key)

    @staticmethod
    def _copy(place: _Place) -> None:
        bucket, key = place
        if not (copy := bucket.copy(key)).exists():
            raise Cause.NOT_FOUND.error(f"its bucket has nothing at {key!r}")
        if copy.is_file():  # a lone file's weights lie beside it
            for name in backend_for(copy).external_files(copy):
                if (
                    not name.startswith("/") and ".." not in name.split("/") and Path(name).name
                ):  # or the load refuses it
                    bucket.copy(posixpath.normpath(posixpath.join(posixpath.dirname(key), name)))
