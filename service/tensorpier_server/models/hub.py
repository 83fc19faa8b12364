"""Fetches `hf://OWNER/REPO[@REVISION]/PATH` sources from the Hugging Face hub."""

import posixpath
import re
from pathlib import Path

from tensorpier.protocol.errors import Cause

SCHEME = "hf://"
_SOURCE = re.compile(r"(?P<repo>[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")


def fetch(source: str, refresh: bool) -> Path:
    """Download the model and its external weights, with progress bars. A cached copy serves unless `refresh`."""
    # Slow to import, and most servers have no use for them.
    import huggingface_hub

    from tensorpier_server.models.onnx_outline import external_files, read_outline

    match = _SOURCE.fullmatch(source[len(SCHEME) :])
    if match is None:
        raise Cause.BAD_REQUEST.error(f"{source!r} is not of the form hf://OWNER/REPO/PATH")
    repo, revision, path = match.groups()

    def download(file: str) -> Path:
        cached = None if refresh else huggingface_hub.try_to_load_from_cache(repo, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        try:
            return Path(huggingface_hub.hf_hub_download(repo, file, revision=revision))
        except Exception as failure:  # the hub's own errors, its HTTP library's and the file system's
            raise Cause.NOT_FOUND.error(f"cannot download {file} from {repo}: {failure}") from None

    model = download(path)
    try:
        weights = external_files(read_outline(model))
    except ValueError as failure:
        raise Cause.BAD_REQUEST.error(f"{path} is not a readable ONNX model: {failure}") from None
    for name in weights:
        download(posixpath.normpath(posixpath.join(posixpath.dirname(path), name)))
    return model
