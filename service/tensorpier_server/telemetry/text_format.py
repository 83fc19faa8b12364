"""Writes Prometheus's text format a series at a time.

prometheus_client's writer takes a whole scrape in one call, and over ten times as long for each line.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import TypeAlias, TypeVar

from tensorpier_server.telemetry.series import Histogram

Labels: TypeAlias = tuple[str, ...]
_Key = TypeVar("_Key", bound=Labels)


def counter(name: str, meaning: str, values: Mapping[_Key, float], labels: Labels = ()) -> Iterator[bytes]:
    return _numbers(f"tensorpier_{name}_total", "counter", meaning, values, labels)


def gauge(name: str, meaning: str, values: Mapping[_Key, float], labels: Labels = ()) -> Iterator[bytes]:
    return _numbers(f"tensorpier_{name}", "gauge", meaning, values, labels)


def histogram(name: str, meaning: str, values: Mapping[_Key, Histogram], labels: Labels) -> Iterator[bytes]:
    name = f"tensorpier_{name}"
    yield _heading(name, "histogram", meaning)
    for key, each in values.items():
        pairs, counts = _pairs(labels, key), list(itertools.accumulate(each.counts))
        buckets = zip(_bucket_starts(name, each.bounds), counts, strict=True)
        lines = [f"{start}{pairs}}} {count}.0\n" for start, count in buckets]
        lines.append(f"{name}_count{{{pairs}}} {counts[-1]}.0\n{name}_sum{{{pairs}}} {each.total}\n")
        yield "".join(lines).encode()


def _numbers(name: str, kind: str, meaning: str, values: Mapping[_Key, float], labels: Labels) -> Iterator[bytes]:
    yield _heading(name, kind, meaning)
    for key, value in values.items():
        yield (f"{name}{{{_pairs(labels, key)}}} {float(value)}\n" if key else f"{name} {float(value)}\n").encode()


def _heading(name: str, kind: str, meaning: str) -> bytes:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n".encode()


@cache
def _bucket_starts(name: str, bounds: Sequence[float]) -> list[str]:
    return [f'{name}_bucket{{le="{bound}",' for bound in (*map(float, bounds), "+Inf")]


def _pairs(labels: Labels, values: Labels) -> str:
    """Labels beyond the last value are left out."""
    return ",".join(map(_pair, labels, values))


@lru_cache(8192)
def _pair(label: str, value: str) -> str:
    text = value.encode(errors="backslashreplace").decode()  # a model's name need not be UTF-8
    text = text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{label}="{text}"'
