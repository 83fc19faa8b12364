"""Which of a repository's files and folders are models."""

from pathlib import Path

from tensorpier_server.spec.backends import BY_SUFFIX, is_model_file

# What file systems and file servers put at the top of a volume. Hidden names cover Kubernetes' `..data`.
_OF_THE_VOLUME = frozenset(["lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir", "#recycle"])


def model_name(path: str, is_folder: bool) -> str | None:
    """The name of the model at this path, if it is one. It takes no `Path`, as each index lists thousands."""
    name = path.rpartition("/")[2]
    if name.startswith((".", "__")) or name in _OF_THE_VOLUME or not name.isprintable():
        return None
    if is_folder:
        return name
    stem, _, suffix = name.rpartition(".")
    return (
        stem
        if f".{suffix.lower()}" in BY_SUFFIX and (suffix not in ("py", "pt") or is_model_file(Path(path)))
        else None
    )
