"""The addresses of folders and files in object storage."""

import re
from importlib.util import find_spec
from typing import NamedTuple

# For each scheme, fsspec's package for it and our extra that installs that.
_PACKAGES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}
# Triton's forms for a private store are s3://HOST:PORT/BUCKET and s3://https://HOST:PORT/BUCKET.
_ENDPOINT = re.compile(r"(https?://[^/]+|[^/]+:\d+)(?:/|$)", re.IGNORECASE)
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]*")


class StoreUrl(NamedTuple):
    """A key in a bucket. Its text leaves out the endpoint, as clients read it."""

    scheme: str
    endpoint: str  # empty for the provider's own, or the one that its variables name
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def child(self, name: str) -> str:
        return f"{self.key}/{name}".removeprefix("/")


def is_store_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(tuple(f"{scheme}://" for scheme in _PACKAGES))


def parse_store_url(text: str) -> StoreUrl:
    """Raises ValueError, which never repeats the address, as someone may have put a secret in it."""
    scheme, _, rest = text.partition("://")
    scheme, endpoint = scheme.lower(), ""
    if scheme not in _PACKAGES:
        raise ValueError("of object stores, only s3:// and gs:// are read; mount or copy any other to a folder")
    if re.match(r"(https?://)?[^/]*(@|:(?!//|\d+(/|$)).*@)", rest) or "?" in rest:
        raise ValueError(f"{scheme}:// addresses take no credentials or options; give them in the provider's variables")
    if scheme == "s3" and (found := _ENDPOINT.match(rest)):
        endpoint, rest = found[1] if "://" in found[1] else f"http://{found[1]}", rest[found.end() :]
    bucket, *parts = [part for part in rest.split("/") if part] or [""]
    if not _BUCKET.fullmatch(bucket) or {".", ".."} & set(parts):
        raise ValueError(f"the address is not of the form {scheme}://BUCKET/PATH")
    package, extra = _PACKAGES[scheme]
    if find_spec(package) is None:
        raise ValueError(f"{scheme}:// needs the package {package}: pip install 'tensorpier[{extra}]'")
    return StoreUrl(scheme, endpoint, bucket, "/".join(parts))
