"""`tensorpier top`: a server's overview, drawn in the terminal."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tensorpier import Client, OdlaError, OdlaStatus
from tensorpier.protocol.overview import CallerActivity, Overview, Percentiles

PATIENCE_SECONDS = 10.0
_BARS = " ▁▂▃▄▅▆▇█"
_ASCII_BARS = " .:-=+*#@"
_LONGEST_NAME = 28
_LONGEST_HISTORY = 60
_WIDTH_OF_FIGURES = 61
_LINES_OF_A_HEADING = 2

_Section = tuple[Sequence[str], list[list[str | Text]]]


def print_once(pier: Client, url: str) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = max(console.width, 160)
    console.print(render(pier.overview(), url, console))


def watch(pier: Client, url: str, interval: float) -> None:
    """Until Ctrl-C. Only a refused key ends it sooner: a server that is away may come back."""
    console, latest = Console(), None
    with contextlib.suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            notice = []
            try:
                latest = pier.overview()
            except OdlaError as error:
                if error.status is OdlaStatus.FAILURE:
                    raise
                notice = [_text(f"no answer; trying again: {error}", "bold white on red")]
            shown = [render(latest, url, console, console.height - len(notice))] if latest else []
            live.update(Group(*notice, *shown), refresh=True)
            time.sleep(interval)


def render(overview: Overview, url: str, console: Console, height: int | None = None) -> RenderableType:
    """With a `height`, each section gets its part of the screen, and says how many rows it leaves out."""
    sections = [_callers(overview, console), _targets(overview), _models(overview), _faults(overview)]
    head = list(_head(overview, url))
    limits = [len(rows) for _, rows in sections]
    if height is not None:
        limits = _fitted(limits, height - len(head) - _LINES_OF_A_HEADING * sum(map(bool, limits)))
    parts: list[RenderableType] = [*head]
    for (columns, rows), limit in zip(sections, limits, strict=True):
        if rows:
            shown = rows if len(rows) <= limit else rows[: limit - 1]
            parts += ["", _table(columns, shown)]
            parts += [_text(f"({len(rows) - len(shown)} not shown)", "dim")] if shown is not rows else []
    return Group(*parts)


def _fitted(wanted: Sequence[int], lines: int) -> list[int]:
    """Each section gets a line, then the callers get all of theirs, and the others share the rest."""
    given = [min(rows, 1) for rows in wanted]
    given[0] = max(given[0], min(wanted[0], lines - sum(given[1:])))
    while sum(given) < lines and (short := [at for at, rows in enumerate(wanted) if given[at] < rows]):
        given[min(short, key=given.__getitem__)] += 1
    return given


def _head(overview: Overview, url: str) -> Iterator[Text]:
    state = _text("ready", "green") if overview["ready"] else _text(f"not ready: {overview['reason']}", "red")
    scope = "" if overview["sees_all"] else f", only tenant {overview['viewer']}"
    rest = f", up {_duration(overview['uptime_seconds'])}, {overview['queued']} queued{scope}"
    yield _text(f"tensorpier {overview['version']} at {url} is ", "bold") + state + _text(rest)
    for device in overview["devices"]:
        used = device["memory_used"]
        memory = "" if used is None or device["host"] else f", memory {_size(used, device['memory_budget'])}"
        restarts = f", restarts {device['worker_restarts']}"
        yield _text(f"{device['name']}: {'up' if device['ready'] else 'down'}{memory}{restarts}")
    holders = [tenant for tenant in overview["tenants"] if tenant["memory_bytes"]]
    if held := [f"{each['tenant']} {_size(each['memory_bytes'], each['memory_quota'])}" for each in holders]:
        yield _text(f"held by tenants: {', '.join(held)}")
    if (refusals := overview.get("refusals")) and refusals["total"]:
        rate = refusals["per_second"]
        counts = f"{refusals['total']} since the start, {rate:.1f} a second now"
        yield _text(f"refused for a bad key, or as garbled: {counts}", "red" if rate else "")
    if barred := [f"{what} for {each['tenant']}" for each in overview["tenants"] for what in each["quarantined"]]:
        yield _text(f"quarantined: {', '.join(barred)}", "red")


def _callers(overview: Overview, console: Console) -> _Section:
    def name(caller: CallerActivity) -> Text:
        return _name(caller["client"] or caller["tenant"])

    longest = max((name(caller).cell_len for caller in overview["callers"]), default=0)
    steps = max(4, min(console.width - _WIDTH_OF_FIGURES - max(longest, len("tenant")), _LONGEST_HISTORY))
    bars = _ASCII_BARS if console.options.ascii_only else _BARS
    rows: list[list[str | Text]] = []
    for caller in sorted(overview["callers"], key=lambda each: (-each["share"], -each.get("running", 0))):
        levels = (max(round(min(share, 1) * (len(bars) - 1)), share > 0) for share in caller["history"][-steps:])
        history = Text("".join(bars[level] for level in levels).rjust(steps), "blue")
        rates: list[str | Text] = [
            f"{caller['requests_per_second']:.1f}",
            _failures(caller["failures_per_second"], ".1f"),
        ]
        counts = str(caller.get("running", "-")), str(caller["queued"])
        figures = [f"{caller['share']:.1%}", *rates, *counts, *_latency(caller["latency"])]
        rows.append([name(caller), history, *figures])
    who, period = "tenant" if overview["has_keys"] else "caller", f"{steps * overview['step_seconds']:g} s"
    return (f"<{who}", f"<{period}", "share", "req/s", "fail/s", "run", "queued", "p50", "p99"), rows


def _targets(overview: Overview) -> _Section:
    return ("<target", "requests", "failed", "device", "p50", "p99"), [
        [
            *(_name(target["name"]), str(target["requests"]), _failures(target["failures"], "d")),
            *(_duration(target["device_seconds"]), *_latency(target["latency"])),
        ]
        for target in overview["targets"]
    ]


def _models(overview: Overview) -> _Section:
    return ("<model", "version", "size", "<state"), [
        [
            *(_name(model["name"]), model["version"], _size(model["memory_bytes"]) if model["memory_bytes"] else "-"),
            _text(model["reason"] or "loaded", "" if model["state"] == "READY" else "red"),
        ]
        for model in overview["models"]
    ]


def _faults(overview: Overview) -> _Section:
    return ("<fault", "ago", "<what happened"), [
        [_text(fault["kind"], "red"), _duration(max(1, overview["time"] - fault["time"])), _text(fault["message"])]
        for fault in overview["faults"]
    ]


def _table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A heading that starts with < is of a column of text. If the last is one, it is cut to fit."""
    table = Table(box=None, pad_edge=False, header_style="bold", expand=columns[-1].startswith("<"))
    for column in columns:
        cut = table.expand and column == columns[-1]
        justify = "left" if column.startswith("<") else "right"
        table.add_column(column.lstrip("<"), justify=justify, no_wrap=True, overflow="crop", ratio=1 if cut else None)  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(_text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _text(text: str, style: str = "") -> Text:
    """A server's text, made safe: neither rich's markup nor a terminal's escape codes act in it."""
    plain = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return Text(plain, style, no_wrap=True, overflow="crop")


def _name(name: str) -> Text:
    text = _text(name)
    if text.cell_len > _LONGEST_NAME:
        text.truncate(_LONGEST_NAME - 3)
        text.append("...")
    return text


def _failures(count: float, form: str) -> Text:
    return _text(format(count, form), "red" if count else "dim")


def _latency(latency: Percentiles | None) -> list[str]:
    return ["-", "-"] if latency is None else [_duration(latency["p50"]), _duration(latency["p99"])]


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.{1 if seconds < 0.01 else 0}f} ms"
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def _size(size: int, limit: int | None = None) -> str:
    power = min((max(size, 1).bit_length() - 1) // 10, 4)
    text = f"{size / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
    return text if limit is None else f"{text} of {_size(limit)}"
