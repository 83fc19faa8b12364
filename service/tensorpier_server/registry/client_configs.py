"""What a client's config may not do: make the server run code that the operator has not chosen to run."""

import contextlib
import os
from collections.abc import Callable, Collection
from pathlib import Path

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.registry.config_syntax import FILE_NAME, Parsed, parse_file
from tensorpier_server.registry.lfs import refuse_pointer
from tensorpier_server.spec.backends import Backend, backend_for


def require_operators_choice(
    files: Collection[Path], asked: Backend | None, on_disk: Callable[[], tuple[Collection[Path], Backend | None]]
) -> None:
    """Checks the files and the backend that a client's config selects. `on_disk` gives the operator's selection."""
    for file in files:
        backend = backend_for(file, asked)
        if not backend.runs_code or not file.exists():
            continue
        with contextlib.suppress(OdlaError):
            own_files, own_backend = on_disk()
            if backend == backend_for(file, own_backend) and _within_versions(file) in map(_within_versions, own_files):
                continue
        raise Cause.NOT_PERMITTED.error(
            f"only the {FILE_NAME} on the server may have {quoted(file.name)} loaded as a {backend.title} model"
        )


def op_libraries(folder: Path | None, parsed: Parsed, from_client: bool) -> tuple[str, ...]:
    """The custom op libraries of the config on disk, which a client's config keeps and cannot add to. This blocks.

    A relative path is looked for in the model's folder, and is otherwise left to the system's loader, as in Triton.
    """
    named = own = list(parsed.message.model_operations.op_library_filename)
    if from_client:
        own = []
        with contextlib.suppress(OdlaError):  # the client's config may be there to replace a broken one
            if folder is not None and (on_disk := parse_file(folder / FILE_NAME)) is not None:
                own = list(on_disk.message.model_operations.op_library_filename)
    if added := set(named) - set(own):
        raise Cause.NOT_PERMITTED.error(
            f"only the {FILE_NAME} on the server may name an op library, such as {quoted(min(added))}"
        )
    return tuple(_located(name, folder) for name in own)


def _located(library: str, folder: Path | None) -> str:
    if folder is None or not os.path.isfile(path := (folder / library).absolute()):  # noqa: PTH113
        return library
    refuse_pointer(path)
    return str(path)


def _within_versions(file: Path) -> Path:
    """The same for a file in any version, as a client's config may serve versions that the operator's leaves out."""
    return Path(*("0" if part.isdecimal() else part for part in file.parts))
