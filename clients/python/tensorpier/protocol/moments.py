"""Reads an end of a period of usage, in the same forms in the SDK, its command and a query."""

import contextlib
import re
from datetime import UTC, datetime, timedelta

from tensorpier.protocol.errors import Cause, quoted

# `fromisoformat` alone takes any character between date and time, and so reads 2026-03-01+02:00 as two o'clock.
_ISO = re.compile(r"(\d{4}-\d\d-\d\d|\d{8})(?:[T ](\d[\d:.,]*))? ?(?:(Z|UTC|GMT)|([+-]\d\d(?::?\d\d){0,2}))?")
_MONTH = re.compile(r"\d{4}-\d\d")
# Other lengths are more likely a year, a date or milliseconds.
_UNIX_SECONDS = re.compile(r"(0|\d{9,10})(\.\d+)?")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGE = re.compile(rf"(\d+(?:\.\d+)?)([{''.join(_UNITS)}])")


def read_moment(name: str, given: str) -> datetime:
    """It has no time zone if the text has a date without one."""
    text = given.strip()
    with contextlib.suppress(ValueError, OverflowError):
        if iso := _ISO.fullmatch(f"{text}-01" if _MONTH.fullmatch(text) else text.upper()):
            day, time, utc, offset = iso.groups("")
            return datetime.fromisoformat(f"{day}T{time or '00'}{'Z' if utc else offset}")
        if _UNIX_SECONDS.fullmatch(text):
            return datetime.fromtimestamp(float(text), UTC)
        if age := _AGE.fullmatch(text):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
    raise Cause.BAD_REQUEST.error(
        f"{name} must be a month, date or time such as 2026-03, 2026-03-01 or 2026-03-01T09:30Z, "
        f"Unix seconds, or an age such as 24h or 7d, but is {quoted(given)}"
    )
