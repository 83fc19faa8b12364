"""Periods of usage as the server takes them, and usage as CSV."""

import csv
from collections.abc import Iterable
from datetime import UTC, date, timedelta
from typing import TextIO, TypeAlias

from tensorpier.protocol.documents import UsageReport
from tensorpier.protocol.moments import read_moment

# A time, a date, Unix seconds, an age, or any of them as text. Without a time zone it is local, as usual in Python.
Moment: TypeAlias = date | float | timedelta | str | None

_AMOUNTS = "requests", "failures", "device_seconds", "queue_seconds", "prompt_tokens", "generated_tokens"
# A spreadsheet runs a cell that starts with one of these, in its usual or its full-width form.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def moment_text(name: str, given: Moment) -> str:
    """With its offset from UTC, since the server may be in another time zone. Empty for None."""
    if given is None:
        return ""
    if isinstance(given, timedelta):
        given = f"{abs(given).total_seconds():f}s"
    # The text of another type may be a time in a zone that it does not state, as numpy's is in UTC.
    moment = read_moment(name, str(given) if isinstance(given, date | float | int | str) else repr(given))
    if moment.utcoffset() is None:
        # `datetime.min` and `max` have no local time.
        moment = moment.astimezone() if 1970 < moment.year < 3000 else moment.replace(tzinfo=UTC)
    return moment.isoformat()


def write_csv(reports: Iterable[UsageReport], file: TextIO) -> None:
    """A row for each tenant and model."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    print("tenant", "model", "kind", "since", "until", *_AMOUNTS, sep=",", file=file)
    for report in reports:
        for used in report["models"]:
            names = _as_text(report["tenant"]), _as_text(used["model"]), used["kind"]
            amounts = [round(used[name], 6) for name in _AMOUNTS]  # type: ignore[literal-required]
            writer.writerow([*names, report["since"], report["until"], *amounts])


def _as_text(name: str) -> str:
    """An apostrophe makes a cell text. A name's own gets one too, so that two names never give the same cell."""
    return f"'{name}" if name.lstrip().startswith((*_FORMULA_STARTS, "'")) else name
