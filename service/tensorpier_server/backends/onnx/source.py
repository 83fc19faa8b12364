"""An ONNX model's files, and how a session gets the model from them, changed or as it is."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import onnx

from tensorpier_server.backends.onnx import adapting, editing, guards
from tensorpier_server.backends.onnx.guards import Guards
from tensorpier_server.common.memory_files import create_memory_file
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
    edits: tuple[Callable[[onnx.ModelProto], object], ...]  # change the graph before each load
    secret: str  # in the names of its guards
    overrides: frozenset[str] = frozenset()  # a request may replace the initializers among these inputs
    op_libraries: Sequence[str] = ()
    owner: object = None  # keeps temporary files in place

    @classmethod
    def of(cls, file: ModelFile, outline: onnx.ModelProto) -> Self:
        """`outline` gets the edits that the model needs."""
        edits = tuple(edit for edit in (adapting.unzip_maps, adapting.replace_missing_locales) if edit(outline))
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
            edits,
            secrets.token_hex(6),
        )

    @property
    def size(self) -> int:
        return self.file.size

    @contextlib.contextmanager
    def opened(self, options: Any, guarded: bool) -> Iterator[tuple[Path | bytes, Guards]]:
        """What to create a session from, with these session options."""
        path = self.file.path
        if not guarded and not self.edits:
            yield path, Guards()
            return
        editable = onnx_outline.EditableModel(path)
        for edit in self.edits:
            edit(editable.model)
        added = guards.add_guards(editable.model, self.secret, self.overrides) if guarded else Guards()
        if not self.edits and not (added.flagged or added.traps or added.lookups or added.shape_checks):
            yield path, added
            return
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        with os.fdopen(create_memory_file("model"), "wb") as file:
            editable.write(file)
            copy = Path(f"/proc/self/fd/{file.fileno()}")
            # Older releases look for external weights in that folder only if the model comes as bytes.
            yield copy.read_bytes() if self.external and file.tell() <= _LARGEST_AS_BYTES else copy, added
