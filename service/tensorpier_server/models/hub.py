"""Fetches `hf://OWNER/REPO[@REVISION]/PATH` sources from the Hugging Face hub."""

import posixpath
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from tensorpier.protocol.errors import Cause
from tensorpier_server.models import torch_file

SCHEME = "hf://"
_LOG_PROGRESS_SECONDS = 5.0
_SOURCE = re.compile(r"(?P<repo>[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")


def fetch(source: str, refresh: bool) -> Path:
    """Download the model and its external weights, with progress bars. A cached copy serves unless `refresh`."""
    # Slow to import, and most servers have no use for them.
    import huggingface_hub
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled
    from tqdm import tqdm

    from tensorpier_server.models.onnx_outline import external_files, read_outline

    match = _SOURCE.fullmatch(source[len(SCHEME) :])
    if match is None:
        raise Cause.BAD_REQUEST.error(f"{source!r} is not of the form hf://OWNER/REPO/PATH")
    repo, revision, path = match.groups()

    # The hub's own bar shows only on a terminal, and a container's log needs one as much.
    interval = 0.1 if sys.stderr.isatty() else _LOG_PROGRESS_SECONDS
    progress: Any = partial(tqdm, mininterval=interval, disable=are_progress_bars_disabled())

    def download(file: str) -> Path:
        cached = None if refresh else huggingface_hub.try_to_load_from_cache(repo, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        try:
            return Path(huggingface_hub.hf_hub_download(repo, file, revision=revision, tqdm_class=progress))
        except Exception as failure:  # the hub's own errors, its HTTP library's and the file system's
            raise Cause.NOT_FOUND.error(f"cannot download {file} from {repo}: {failure}") from None

    model = download(path)
    if model.suffix.lower() == torch_file.SUFFIX:
        return model
    try:
        weights = external_files(read_outline(model))
    except ValueError as failure:
        raise Cause.BAD_REQUEST.error(f"cannot read {path}: {failure}") from None
    for name in weights:
        download(posixpath.normpath(posixpath.join(posixpath.dirname(path), name)))
    return model
