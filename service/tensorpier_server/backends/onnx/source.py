"""An ONNX model's files, and how a session gets the model from them, changed or as it is."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import onnx

from tensorpier_server.backends.onnx import editing, guards
from tensorpier_server.backends.onnx.guards import Guards
from tensorpier_server.spec import onnx_outline
from tensorpier_server.spec.load_specs import ModelFile

# A model that is given as bytes is copied under the GIL, and kept for as long as its session.
_LARGEST_AS_BYTES = 8 * 2**20


class ModelSource(NamedTuple):
    """A model on disk, with what its graph says about how to load it."""

    file: ModelFile
    external: Sequence[str]
    scalars: frozenset[str]  # tensors of rank 0, which ONNX Runtime reports just like those of unknown rank
    ops: frozenset[str]
    has_lookups: bool
    has_control_flow: bool
    edit: Callable[[onnx.ModelProto], None] | None = None  # changes the graph before each load
    owner: object = None  # keeps temporary files in place

    @classmethod
    def of(cls, file: ModelFile, outline: onnx.ModelProto) -> Self:
        scalars = (
            value.name
            for value in (*outline.graph.input, *outline.graph.output)
            if value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim
        )
        nodes = editing.every_node(outline)
        return cls(
            file,
            onnx_outline.external_files(outline),
            frozenset(scalars),
            frozenset(node.op_type for node in nodes),
            guards.has_lookups(nodes, editing.opset_of(outline)),
            any(map(editing.subgraphs, nodes)),
        )

    @property
    def size(self) -> int:
        return self.file.size

    @contextlib.contextmanager
    def opened(self, options: Any, guarded: bool) -> Iterator[tuple[Path | bytes, Guards]]:
        """What to create a session from, with these session options."""
        path = self.file.path
        if not guarded and self.edit is None:
            yield path, Guards()
            return
        editable = onnx_outline.EditableModel(path)
        if self.edit is not None:
            self.edit(editable.model)
        added = guards.add_guards(editable.model) if guarded else Guards()
        if self.edit is None and not (added.flagged or added.traps or added.lookups or added.shape_checks):
            yield path, added
            return
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        with os.fdopen(os.memfd_create("model"), "wb") as file:
            editable.write(file)
            copy = Path(f"/proc/self/fd/{file.fileno()}")
            # Older releases look for external weights in that folder only if the model comes as bytes.
            yield copy.read_bytes() if self.external and file.tell() <= _LARGEST_AS_BYTES else copy, added
