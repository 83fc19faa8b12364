"""The reply to a request for usage: each tenant's amounts, by model, for a period or for all time."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import cast

from msgspec.structs import asdict

from tensorpier.protocol.documents import ModelUsage, TenantUsage, UsageReport
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.moments import read_moment
from tensorpier_server.store.usage_history import Account
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.telemetry.usage import total_of
from tensorpier_server.tenants.tenant import Tenant, TenantPolicy

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LATEST = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND
# In a query, the plus of an offset arrives as a space unless it was escaped.
_SPACE_FOR_PLUS = re.compile(r"([T:][\d.]{1,20}) {1,2}(?=\d)")
_REMOVED = TenantPolicy(0, 0, weight=0.0)


async def usage_reports(state: ServerState, viewer: Tenant, since: str, until: str) -> Iterator[UsageReport]:
    """Every tenant's for an admin, and otherwise the viewer's own. A period also has the tenants that were removed."""
    start, end = _parse_time("since", since), _parse_time("until", until)
    if start is None and end is None:
        totals = state.usage_keeper.totals()
        return (_report(each, totals.get(each["tenant"], Account({}))) for each in state.usage(viewer))
    if start is not None and end is not None and end < start:
        raise Cause.BAD_REQUEST.error(f"until ({_format_time(end)}) is before since ({_format_time(start)})")
    accounts = await state.usage_keeper.in_period(None if viewer.policy.admin else viewer.name, start, end)

    def reports() -> Iterator[UsageReport]:
        for present in state.usage(viewer):
            yield _for_period(present, accounts.pop(present["tenant"], Account({}, start, end)))
        for name, account in accounts.items():
            if account.models:
                yield _for_period(state.usage_of(Tenant(name, _REMOVED, number=-1)), account)

    return reports()


def _for_period(present: TenantUsage, account: Account) -> UsageReport:
    return _report(cast(TenantUsage, present | asdict(total_of(account.models.values()))), account)


def _report(usage: TenantUsage, account: Account) -> UsageReport:
    models = [
        cast(ModelUsage, {"model": model, "kind": kind, **asdict(used)})
        for (model, kind), used in sorted(account.models.items())
    ]
    return {**usage, "since": _format_time(account.since), "until": _format_time(account.until), "models": models}


def _parse_time(name: str, text: str) -> int | None:
    if not text:
        return None
    moment = read_moment(name, _SPACE_FOR_PLUS.sub(r"\1+", text))
    return min(max((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND, 0), _LATEST)


def _format_time(microseconds: int | None) -> str | None:
    return None if microseconds is None else (_EPOCH + microseconds * _MICROSECOND).isoformat()
