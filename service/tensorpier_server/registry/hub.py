"""Fetches `hf://OWNER/REPO[@REVISION][/PATH]` sources from the Hugging Face hub: a whole model, or a file.

It uses only what huggingface_hub has had since 0.34, as transformers 4 and optimum hold that library below 1.0.
"""

import contextlib
import glob
import inspect
import json
import os
import posixpath
import re
import sys
from functools import partial
from http import HTTPStatus
from http.client import responses
from pathlib import Path, PurePosixPath
from typing import Any

from tensorpier.protocol.errors import Cause
from tensorpier_server.registry import checkpoints
from tensorpier_server.registry.hub_uri import HubUri, parse
from tensorpier_server.spec.backends import backend_for

# Beside a repository's snapshots in the cache: for each commit, a JSON list of its files.
_LISTINGS = "tensorpier-listings-1"
_LOG_PROGRESS_SECONDS = 5.0
_QUERY = re.compile(r"\?\S+")  # of an address


def fetch(source: str, refresh: bool, with_code: bool = False) -> Path:
    """Download a model's files, with progress bars. A cached copy serves unless `refresh`.

    For a whole repository or a folder of one, this returns its config.json, and `with_code` brings its Python files.
    """
    # The shared store puts each file in another folder, and ONNX Runtime reads weights only from their model's.
    os.environ.setdefault("HF_HUB_DISABLE_SHARED_BLOBS", "1")
    uri = parse(source)
    folder, name = posixpath.split(uri.path_in_repo)
    if name == checkpoints.CONFIG:
        return _fetch_checkpoint(uri, folder, refresh, with_code)
    if not name or source.endswith("/"):
        return _fetch_checkpoint(uri, uri.path_in_repo, refresh, with_code)
    return _fetch_at(uri, uri.revision, refresh)


def _fetch_checkpoint(uri: HubUri, folder: str, refresh: bool, with_code: bool) -> Path:
    prefix = f"{folder}/" if folder else ""
    snapshot, files = _list(uri, prefix, refresh)

    def download(name: str) -> Path:
        return _download(uri, prefix + name, snapshot.name, False)  # all from one commit

    names = {file.removeprefix(prefix) for file in files if file.startswith(prefix)}
    for name in checkpoints.needed_files(names, download, with_code):
        download(name)
    return snapshot / prefix / checkpoints.CONFIG


def _list(uri: HubUri, prefix: str, refresh: bool) -> tuple[Path, list[str]]:
    """A commit's folder in the cache, and its files. The folder alone would not tell whether it has all of them."""
    # The library is slow to import, and most servers have no use for it.
    from huggingface_hub import snapshot_download

    def find_snapshot(only_cached: bool) -> Path:
        where: dict[str, Any] = {"repo_id": uri.id, "repo_type": uri.type, "revision": uri.revision}
        config = glob.escape(prefix + checkpoints.CONFIG)
        return Path(
            snapshot_download(**where, allow_patterns=config, local_files_only=only_cached, tqdm_class=_no_bar())
        )

    try:
        if not refresh:
            with contextlib.suppress(OSError, ValueError):
                snapshot = find_snapshot(only_cached=True)
                return snapshot, json.loads(_listing_of(snapshot).read_bytes())
        snapshot = find_snapshot(only_cached=False)
        return snapshot, _files_of(uri, snapshot, prefix)
    except Exception as failure:
        cause, reason = _explain(failure)
        raise cause.error(f"cannot download {uri.id}: {reason}") from None


def _listing_of(snapshot: Path) -> Path:
    return snapshot.parents[1] / _LISTINGS / snapshot.name


def _files_of(uri: HubUri, snapshot: Path, prefix: str) -> list[str]:
    from huggingface_hub import HfApi

    listing = _listing_of(snapshot)
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(listing.read_bytes()))
    try:
        files = HfApi().list_repo_files(uri.id, repo_type=uri.type, revision=snapshot.name)
    except Exception:
        if not checkpoints.is_checkpoint(snapshot / prefix):
            raise
        # The hub is out of reach, and another library filled the cache.
        return [prefix + name for name in checkpoints.files_in(snapshot / prefix)]
    with contextlib.suppress(OSError):  # a cache that is read-only may still have every file
        listing.parent.mkdir(parents=True, exist_ok=True)
        listing.write_text(json.dumps(files))
    return files


def _no_bar() -> Any:
    from tqdm import tqdm

    class Hidden(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return Hidden


def _fetch_at(uri: HubUri, revision: str | None, refresh: bool) -> Path:
    path = uri.path_in_repo
    model = _download(uri, path, revision, refresh)
    for name in backend_for(model).external_files(model):
        file = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
        commit = _commit_of(_download(uri, file, revision, refresh), file)
        if commit not in (_commit_of(model, path), revision):  # the branch has moved since the model was fetched
            return _fetch_at(uri, commit, refresh)
    return model


def _commit_of(cached: Path, file: str) -> str:
    return cached.parents[len(PurePosixPath(file).parts) - 1].name


def _download(uri: HubUri, file: str, revision: str | None, refresh: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled
    from tqdm import tqdm

    # The hub's own bar shows only on a terminal, and a container's log needs one as much. Release 0.x takes none.
    interval = 0.1 if sys.stderr.isatty() else _LOG_PROGRESS_SECONDS
    progress: Any = partial(tqdm, mininterval=interval, disable=are_progress_bars_disabled())
    bar = {"tqdm_class": progress} if "tqdm_class" in inspect.signature(hf_hub_download).parameters else {}
    try:
        cached = None if refresh else try_to_load_from_cache(uri.id, file, revision=revision, repo_type=uri.type)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(uri.id, file, revision=revision, repo_type=uri.type, **bar))
    except Exception as failure:  # the hub's own errors, its HTTP library's and the file system's
        cause, reason = _explain(failure)
        raise cause.error(f"cannot download {file} from {uri.id}: {reason}") from None


def _explain(failure: BaseException) -> tuple[Cause, str]:
    """The cause and text of a failed download.

    Clients read it, so it leaves out the hub's text wherever that may hold a signed address. No cause is one that
    clients retry, as the hub's library has done so already.
    """
    from huggingface_hub import errors

    match failure:
        # Its own text blames the connection, whatever the reason.
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as reason):
            return _explain(reason)
        case errors.OfflineModeIsEnabled():
            return Cause.NOT_FOUND, "it is not in the cache, and HF_HUB_OFFLINE is set"
        case errors.GatedRepoError():
            return Cause.NOT_FOUND, "the repository is gated; ask for access on the hub, and set the server's HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return Cause.NOT_FOUND, "there is no such repository, or it is private and HF_TOKEN does not open it"
        case errors.RevisionNotFoundError():
            return Cause.NOT_FOUND, "there is no such revision"
        case errors.HfHubHTTPError(response=response):
            if (code := response.status_code) == HTTPStatus.NOT_FOUND:
                return Cause.NOT_FOUND, "there is no such file"
            refused = code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            advice = "; check the server's HF_TOKEN" if refused else ""
            return Cause.OUT_OF_SERVICE, f"the hub answered {code} {responses.get(code, '')}{advice}"
        case ValueError():
            return Cause.BAD_REQUEST, str(failure)
    return Cause.OUT_OF_SERVICE, f"{type(failure).__name__}: {_QUERY.sub('', str(failure))}"
