"""Parses `hf://` sources as the hub's library does in its recent releases. The older ones have no parser."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from tensorpier.protocol.errors import Cause

SCHEME = "hf://"
_URI = re.compile(
    r"(?:(?P<type>model|dataset|space|kernel|bucket)s/)?+"
    r"(?P<id>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?"
    r"(?P<path>(?:/[^/]+)*)"
)


class HubUri(NamedTuple):
    """A repository on the Hugging Face hub, and a file or folder in it."""

    type: str
    id: str
    revision: str | None
    path_in_repo: str


def parse(source: str) -> HubUri:
    malformed = f"{source!r} is not of the form hf://OWNER/REPO or hf://OWNER/REPO/PATH"
    if (found := _URI.fullmatch(source[len(SCHEME) :].strip("/"))) is None or ".." in found["path"].split("/"):
        raise Cause.BAD_REQUEST.error(malformed)
    if found["type"] == "bucket":
        raise Cause.BAD_REQUEST.error(f"{malformed}: it must name a repository, or a file in one")
    revision = found["revision"] and unquote(found["revision"])
    return HubUri(found["type"] or "model", found["id"], revision, found["path"].removeprefix("/"))
