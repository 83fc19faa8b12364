"""The progress bars of maps. Those that run at once share a display, or they would draw over each other."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: "Progress | None" = None
_lock = threading.RLock()  # a garbage collection may end a map while this thread has it


@contextlib.contextmanager
def progress_bar(label: str, source: object, wanted: bool) -> Iterator[Callable[[], None]]:
    """Gives the function to call for each result."""
    global _display
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda: None
        return
    with _lock:
        display = _display = _display or _new_display()
        task = display.add_task(label, total=_length(source))
        display.start()
    try:
        yield partial(display.advance, task)
    finally:
        with _lock:
            if len(display.tasks) > 1:
                display.remove_task(task)
            else:
                _display = None
                display.stop()


def _new_display() -> "Progress":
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
    return progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=on_terminal)


def _length(source: object) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a data loader over a stream has the method, but no length
        return None
