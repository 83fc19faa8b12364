"""An ONNX model's files, and how a session gets the model from them, changed or as it is."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import onnx

from tensorpier_server.backends.onnx import editing, guards
from tensorpier_server.backends.onnx.guards import Guards
from tensorpier_server.spec import onnx_outline
from tensorpier_server.spec.description import fingerprint, require_unchanged

# A model that is given as bytes is copied under the GIL, and kept for as long as its session.
_LARGEST_AS_BYTES = 8 * 2**20


class ModelSource(NamedTuple):
    """A model on disk, with what its graph says about how to load it."""

    path: Path
    size: int  # with its external weights
    external: Sequence[str]
    fingerprints: dict[Path, tuple[int, int, int]]
    scalars: frozenset[str]  # tensors of rank 0, which ONNX Runtime reports just like those of unknown rank
    ops: frozenset[str]
    has_lookups: bool
    has_control_flow: bool
    edit: Callable[[onnx.ModelProto], None] | None = None  # changes the graph before each load
    owner: object = None  # keeps temporary files in place

    @classmethod
    def of(cls, path: Path, size: int, outline: onnx.ModelProto) -> Self:
        external = onnx_outline.external_files(outline)
        files = [path, *(path.parent / name for name in external)]
        scalars = (
            value.name
            for value in (*outline.graph.input, *outline.graph.output)
            if value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim
        )
        nodes = editing.every_node(outline)
        return cls(
            path,
            size,
            external,
            {file: fingerprint(file) for file in files if os.path.isfile(file)},  # noqa: PTH113 (it never raises)
            frozenset(scalars),
            frozenset(node.op_type for node in nodes),
            guards.has_lookups(nodes, editing.opset_of(outline)),
            any(map(editing.subgraphs, nodes)),
        )

    @contextlib.contextmanager
    def opened(self, options: Any, guarded: bool) -> Iterator[tuple[Path | bytes, Guards]]:
        """What to create a session from, with these session options. Every session must get the same weights."""
        self._require_unchanged()
        with self._model(options, guarded) as (model, added):
            # ONNX Runtime also accepts weights beside the file that a linked model leads to, if it is given the link.
            folders = [self.path.parent.resolve(), *([self.path.resolve().parent] if model is self.path else [])]
            with _linked_weights(options, self.path, self.external, folders):
                yield model, added
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        for file, measured in self.fingerprints.items():
            require_unchanged(file, measured)

    @contextlib.contextmanager
    def _model(self, options: Any, guarded: bool) -> Iterator[tuple[Path | bytes, Guards]]:
        if not guarded and self.edit is None:
            yield self.path, Guards()
            return
        editable = onnx_outline.EditableModel(self.path)
        if self.edit is not None:
            self.edit(editable.model)
        added = guards.add_guards(editable.model) if guarded else Guards()
        if self.edit is None and not (added.flagged or added.traps or added.lookups or added.shape_checks):
            yield self.path, added
            return
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.path.parent))
        with os.fdopen(os.memfd_create("model"), "wb") as file:
            editable.write(file)
            copy = Path(f"/proc/self/fd/{file.fileno()}")
            # Older releases look for external weights in that folder only if the model comes as bytes.
            yield copy.read_bytes() if self.external and file.tell() <= _LARGEST_AS_BYTES else copy, added


@contextlib.contextmanager
def _linked_weights(options: Any, model: Path, names: Sequence[str], folders: Sequence[Path]) -> Iterator[None]:
    """ONNX Runtime refuses weights behind a link that leaves the model's folder, as in the hub's cache and in DVC's.

    Those are handed over in memory. A name that itself leaves the folder is still refused, and an upload has no links.
    """
    files = [model.parent / name for name in names]
    escapes = any(Path(name).is_absolute() or ".." in Path(name).parts for name in names)
    if not escapes and not all(any(map(file.resolve().is_relative_to, folders)) for file in files):
        contents = [np.memmap(file, mode="r") for file in files]  # which must outlast the load
        options.add_external_initializers_from_files_in_memory(names, contents, list(map(len, contents)))
    yield
