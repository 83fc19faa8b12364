"""Which files belong to a Python model. Its snapshot copies those, and has links to what lies around them."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause

MAX_FILES = 100_000
# A model may reach this far above its folder with `..`, unless a folder there has more entries than this.
_LEVELS_ABOVE, _MOST_NEIGHBOURS = 2, 10_000
_LEFT_OUT = ("__pycache__", "lost+found")
# A folder that holds one of these is an environment or a history, which is large and does not change with the model.
_LINKED_IF_HOLDING = ("pyvenv.cfg", "conda-meta", "HEAD")


class Layout(NamedTuple):
    """A snapshot's contents, by their paths in it."""

    home: Path  # the model's folder
    file: Path
    copies: dict[Path, Path]  # with their sources
    links: dict[Path, Path]  # with their targets
    folders: list[Path]


def layout_of(file: Path, folder: Path | None) -> Layout:
    """`folder` is None for a lone file, which owns only the files beside it that it mentions. This blocks."""
    home = Path(os.path.abspath(folder or file.parent))  # noqa: PTH100, as links must stay
    file, top = Path(os.path.abspath(file)), [home, *home.parents][: _LEVELS_ABOVE + 1][-1]  # noqa: PTH100
    if not file.is_relative_to(home):
        home, top = file.parent, file.parent
    layout = Layout(home.relative_to(top), file.relative_to(top), {}, {}, [home.relative_to(top)])
    if folder is None:
        own = _mentioned_by(file)
    else:
        own = {each for each in home.iterdir() if not each.name.isdecimal() or file.is_relative_to(each)}
    for each in sorted(own):
        _add(layout, each, top, file, (home.resolve(),))
    for level in [home, *home.parents][: len(layout.home.parts) + 1]:
        with contextlib.suppress(OSError):
            for each in itertools.islice(level.iterdir(), _MOST_NEIGHBOURS):
                if each not in own and not home.is_relative_to(each) and each.name not in _LEFT_OUT:
                    layout.links[each.relative_to(top)] = each
    return layout


def _add(layout: Layout, path: Path, top: Path, model: Path, enclosing: tuple[Path, ...]) -> None:
    place = path.relative_to(top)
    if path.name in _LEFT_OUT or path.name.startswith(".."):  # a projected volume's files are links into those
        return
    if path.is_file():
        layout.copies[place] = path
        if len(layout.copies) > MAX_FILES:
            raise Cause.TOO_LARGE.error(f"its folder holds over {MAX_FILES} files; link to such data instead")
    elif path.is_dir():
        # Only compared, and never read: a path through /proc/PID/root resolves to another place.
        real = path.resolve()
        leads_away = path.is_symlink() and (real in enclosing or not any(map(real.is_relative_to, enclosing)))
        is_foreign = leads_away or any((path / each).exists() for each in _LINKED_IF_HOLDING)
        if is_foreign and not model.is_relative_to(path):
            layout.links[place] = path
            return
        layout.folders.append(place)
        for each in path.iterdir():
            _add(layout, each, top, model, (*enclosing, real))


def _mentioned_by(file: Path) -> set[Path]:
    """The file, the modules and packages beside it that it names, what those name, and so on for data files."""
    own, unread, beside = {file}, [file], list(itertools.islice(file.parent.iterdir(), _MOST_NEIGHBOURS))
    while unread:
        text = unread.pop().read_text(errors="replace")
        imported = set(_imported_by(text))
        for each in beside:
            is_code = each.stem in imported and (each.suffix == ".py" or (each / "__init__.py").exists())
            if each not in own and (is_code or (each.name in text and each.is_file())):
                own.add(each)
                unread += [each] * (each.suffix == ".py")
    return own


def _imported_by(text: str) -> Iterator[str]:
    for statement in re.findall(r"^[ \t]*(?:import|from)\b(.*)", text, re.MULTILINE):
        yield from re.findall(r"\w+", statement)
