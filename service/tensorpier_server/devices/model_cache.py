"""The folder in which backends keep compiled models."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger(__name__)


@contextlib.contextmanager
def model_cache(kernel_cache: Path) -> Iterator[Path | None]:
    """Yields `models` under the kernel cache, or None where no folder at all can be written.

    If that folder is read-only, a temporary one takes its place and links to its files. So what was compiled into
    an image is still used, and anything else is compiled again at each start.
    """
    folder = kernel_cache.absolute() / "models"
    if _can_write(folder):
        yield folder
        return
    with contextlib.ExitStack() as stack:
        try:
            temporary = tempfile.TemporaryDirectory(prefix="tensorpier-models-", ignore_cleanup_errors=True)
            overlay = Path(stack.enter_context(temporary))
            for file in filter(Path.is_file, folder.rglob("*")):
                link = overlay / file.relative_to(folder)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
        except OSError as failure:
            log.info("there is no folder for compiled models (kernel_cache): %s", failure)
            overlay = None
        yield overlay


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
