"""Sends a model to the server, a chunk at a time."""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tensorpier._calls import Dialect
from tensorpier._model_files import ModelFile, find_model
from tensorpier._plans import Plan, Send
from tensorpier._retries import Attempts
from tensorpier.protocol.documents import UploadTicket
from tensorpier.protocol.errors import NotFoundError, OdlaError

if TYPE_CHECKING:
    from rich.progress import Progress

# Short, as someone may be waiting on Ctrl-C. An upload that is not cancelled expires.
_CANCEL_SECONDS = 2.0
_MOST_TRIES = 3


def upload(
    dialect: Dialect, path: str | os.PathLike[str], name: str | None, progress: bool, attempts: Callable[[], Attempts]
) -> Plan[str]:
    default_name, files = yield partial(find_model, path)
    model: str = default_name if name is None else name
    for tries_left in reversed(range(_MOST_TRIES)):
        if (yield from _send_files(dialect, model, files, _progress_bar(progress), attempts, tries_left > 0)):
            break
    return model


def _send_files(
    dialect: Dialect,
    model: str,
    files: Sequence[ModelFile],
    bar: "Progress",
    attempts: Callable[[], Attempts],
    may_start_over: bool,
) -> Plan[bool]:
    """Returns False if the connection broke during the load, which makes the server drop the files."""
    sizes = {file.path: file.size for file in files}
    ticket: UploadTicket = yield Send(dialect.begin_upload(model, sizes), attempts())
    try:
        with bar:
            task = bar.add_task(f"uploading {model}", total=sum(sizes.values()))
            for position, file in enumerate(files):
                for offset in range(0, file.size, ticket["chunk_bytes"]):
                    chunk = yield partial(file.read, offset, ticket["chunk_bytes"])
                    yield Send(dialect.write_upload(ticket["id"], position, offset, chunk), attempts())
                    bar.advance(task, len(chunk))
            bar.update(task, description=f"loading {model}")
            try:
                yield Send(dialect.finish_upload(ticket["id"]), finishing := attempts())
            except NotFoundError:
                if finishing.lost_a_reply and may_start_over:
                    return False
                raise
            bar.update(task, description=f"uploaded {model}")
    except GeneratorExit:  # nobody is left to take another step
        raise
    except BaseException:
        with contextlib.suppress(OdlaError):
            yield Send(dialect.cancel_upload(ticket["id"]), Attempts(_CANCEL_SECONDS, retries=0))
        raise
    return True


def _progress_bar(wanted: bool) -> "Progress":
    # Imported here, so that programs which never upload do not pay for it.
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

    console = Console(stderr=True)
    console.quiet = not (wanted and console.is_terminal)
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, disable=console.quiet, redirect_stdout=False)
