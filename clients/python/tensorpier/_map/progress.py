"""The progress bar of a map."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sized


@contextlib.contextmanager
def progress_bar(label: str, source: object, wanted: bool) -> Iterator[Callable[[], None]]:
    """Gives the function to call for each result."""
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda: None
        return
    # Imported here, so that a program without a terminal does not pay for it.
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        *(progress.BarColumn(), progress.MofNCompleteColumn()),
        *(progress.TimeElapsedColumn(), progress.TimeRemainingColumn()),
    )
    # What the caller prints goes above the bar, but only if it was bound for the terminal anyway.
    on_terminal = sys.stdout is not None and sys.stdout.isatty()
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=on_terminal) as bar:
        task = bar.add_task(label, total=_length(source))
        yield lambda: bar.advance(task)


def _length(source: object) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a data loader over a stream has the method, but no answer
        return None
