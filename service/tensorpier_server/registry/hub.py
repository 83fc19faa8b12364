"""Fetches `hf://OWNER/REPO[@REVISION][/PATH]` sources from the Hugging Face hub: a whole model, or a file."""

import contextlib
import glob
import os
import posixpath
import sys
from functools import partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from tensorpier.protocol.errors import Cause
from tensorpier_server.registry import checkpoints
from tensorpier_server.spec.backends import backend_for

if TYPE_CHECKING:
    from huggingface_hub import HfUri

SCHEME = "hf://"
_LOG_PROGRESS_SECONDS = 5.0


def fetch(source: str, refresh: bool, with_code: bool = False) -> Path:
    """Download a model's files, with progress bars. A cached copy serves unless `refresh`.

    For a whole repository or a folder of one, this returns its config.json, and `with_code` brings its Python files.
    """
    # The shared store puts each file in another folder, and ONNX Runtime reads weights only from their model's.
    os.environ.setdefault("HF_HUB_DISABLE_SHARED_BLOBS", "1")
    # These are slow to import, and most servers have no use for them.
    from huggingface_hub import parse_hf_uri

    malformed = f"{source!r} is not of the form hf://OWNER/REPO or hf://OWNER/REPO/PATH"
    try:
        uri = parse_hf_uri(SCHEME + source[len(SCHEME) :])
    except ValueError as failure:
        raise Cause.BAD_REQUEST.error(f"{malformed}: {failure}") from None
    if uri.is_bucket:
        raise Cause.BAD_REQUEST.error(f"{malformed}: it must name a repository, or a file in one")
    folder, name = posixpath.split(uri.path_in_repo)
    if name == checkpoints.CONFIG:
        return _fetch_checkpoint(uri, folder, refresh, with_code)
    if not name or source.endswith("/"):
        return _fetch_checkpoint(uri, uri.path_in_repo, refresh, with_code)
    return _fetch_at(uri, uri.revision, refresh)


def _fetch_checkpoint(uri: "HfUri", folder: str, refresh: bool, with_code: bool) -> Path:
    prefix = f"{folder}/" if folder else ""
    snapshot, files = _list(uri, prefix, refresh)

    def download(name: str) -> Path:
        return _download(uri, prefix + name, snapshot.name, False)  # all from one commit

    names = {file.removeprefix(prefix) for file in files if file.startswith(prefix)}
    for name in checkpoints.needed_files(names, download, with_code):
        download(name)
    return snapshot / prefix / checkpoints.CONFIG


def _list(uri: "HfUri", prefix: str, refresh: bool) -> tuple[Path, list[str]]:
    """A commit's folder in the cache, and its files. The folder alone would not tell whether it has all of them."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    def listed(only_cached: bool) -> tuple[Path, list[str]]:
        where: dict[str, Any] = {"repo_id": uri.id, "repo_type": uri.type}
        config = glob.escape(prefix + checkpoints.CONFIG)
        found = snapshot_download(
            **where, revision=uri.revision, allow_patterns=config, local_files_only=only_cached, tqdm_class=_no_bar()
        )
        return Path(found), [file.path for file in get_cached_repo_tree(**where, revision=Path(found).name)]

    try:
        if not refresh:
            with contextlib.suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError):
                return listed(only_cached=True)
        return listed(only_cached=False)
    except errors.CachedRepoTreeNotFoundError:  # the hub is out of reach, and another library filled the cache
        snapshot = Path(snapshot_download(uri.id, repo_type=uri.type, revision=uri.revision, local_files_only=True))
        return snapshot, [prefix + name for name in checkpoints.files_in(snapshot / prefix)]
    except Exception as failure:
        cause, reason = _explain(failure)
        raise cause.error(f"cannot download {uri.id}: {reason}") from None


def _no_bar() -> Any:
    from tqdm import tqdm

    class Hidden(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return Hidden


def _fetch_at(uri: "HfUri", revision: str | None, refresh: bool) -> Path:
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


def _download(uri: "HfUri", file: str, revision: str | None, refresh: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled
    from tqdm import tqdm

    # The hub's own bar shows only on a terminal, and a container's log needs one as much.
    interval = 0.1 if sys.stderr.isatty() else _LOG_PROGRESS_SECONDS
    progress: Any = partial(tqdm, mininterval=interval, disable=are_progress_bars_disabled())
    try:
        cached = None if refresh else try_to_load_from_cache(uri.id, file, revision=revision, repo_type=uri.type)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(uri.id, file, revision=revision, repo_type=uri.type, tqdm_class=progress))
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
            if response.status_code == HTTPStatus.NOT_FOUND:
                return Cause.NOT_FOUND, "there is no such file"
            refused = response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            advice = "; check the server's HF_TOKEN" if refused else ""
            return Cause.OUT_OF_SERVICE, f"the hub answered {response.status_code} {response.reason_phrase}{advice}"
        case ValueError():
            return Cause.BAD_REQUEST, str(failure)
    return Cause.OUT_OF_SERVICE, f"{type(failure).__name__}: {failure}"
