"""Arrays in .npy and .npz files, for the command line. Pickles are neither read nor written."""

import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array

# What numpy calls the arrays that were saved without a name.
_UNNAMED = re.compile(r"arr_\d+")


def read_arrays(arguments: Iterable[str]) -> list[tuple[str | None, Array]]:
    """The arrays in `FILE` and `NAME=FILE` arguments, in order, each with its name if it has one."""
    arrays: list[tuple[str | None, Array]] = []
    for argument in arguments:
        name, _, file = (
            ("", "", argument) if Path(argument).exists() or "=" not in argument else argument.partition("=")
        )
        try:
            loaded = np.load(Path(file).expanduser(), allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                arrays.append((name or None, loaded))
                continue
            with loaded:
                members = [(None if _UNNAMED.fullmatch(key) else key, loaded[key]) for key in loaded.files]
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise ValueError(f"{file} is not a .npy or .npz file of plain arrays") from None
        if name and len(members) != 1:
            raise ValueError(f"{file} holds {len(members)} arrays, so it cannot be the one input {name!r}")
        arrays += [(name or key, array) for key, array in members]
    return arrays


def name_arrays(arrays: Sequence[tuple[str | None, Array]], names: Sequence[str]) -> dict[str, Array]:
    """Arrays without a name go, in order, to the model's inputs that have no array yet."""
    inputs = {name: array for name, array in arrays if name is not None}
    unnamed = [array for name, array in arrays if name is None]
    free = [name for name in names if name not in inputs]
    if len(unnamed) > len(free) or len(inputs) + len(unnamed) < len(arrays):
        raise ValueError(f"{len(arrays)} arrays were given, but the model takes one each for {', '.join(names)}")
    return inputs | dict(zip(free, unnamed, strict=False))


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(arrays) == 1:
        with path.open("wb") as file:
            np.save(file, _storable(*arrays.values()))
    elif suffix == ".npz":
        # np.savez takes names as keywords, which an output called "file" would break.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(array))
    else:
        raise ValueError(f"{path} must end in .npz, or in .npy for one result; the results are {', '.join(arrays)}")


def show_arrays(arrays: Mapping[str, Array], with_values: bool) -> str:
    lines = []
    for name, array in arrays.items():
        lines.append(f"{name}: {ElementType.of(array.dtype).name} {list(array.shape)}")
        if with_values:
            lines.append(str(array))
    return "\n".join(lines)


def _storable(array: Array) -> Array:
    """The array in a type that .npy has. It lacks objects, BF16 and FP8; FP32 holds the last two exactly."""
    element = ElementType.of(array.dtype)
    if element is ElementType.BYTES:
        return array.astype(np.bytes_)
    return (
        array.astype(np.float32) if element in (ElementType.BF16, ElementType.FP8E4M3, ElementType.FP8E5M2) else array
    )
