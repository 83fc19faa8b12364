"""Reads a .pt2 file for a device, without the classes that its inputs and outputs were packed in."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import PT2ArchiveReader, _load_exported_programs
from torch.export.pt2_archive.constants import ARCHIVE_VERSION_VALUE
from torch.fx import Node

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.backends.torch.failures import first_line
from tensorpier_server.devices.torch_errors import device_fault

_PROGRAM = "models/model.json"
_PROGRAM_BEFORE_2_8 = "serialized_exported_program.json"
_WEIGHT = re.compile(r"/data/(weights|constants)/[^.]*$")
_HOST = torch.device("cpu")


class Step(NamedTuple):
    """One step of a path: from a container to one of its members."""

    position: int
    key: object = None  # a dict's key or a field's name, if it has one


TreePath: TypeAlias = tuple[Step, ...]


class Program(NamedTuple):
    """An exported program, and the path of each input and output within the containers that it was packed in."""

    exported: ExportedProgram
    input_paths: list[TreePath]  # the first step is to an argument
    output_paths: list[TreePath]
    exported_on: str  # a type of device, such as `cuda`


class _MappedRecords:
    """torch's reader of an archive's members, but it maps weights into memory instead of reading them.

    They then take no memory that the system cannot reclaim, however long a standby worker waits.
    """

    def __init__(self, records: Any, path: Path) -> None:
        self._records = records
        self._file: Any = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._records, name)

    def get_storage_from_record(self, name: str, count: int, dtype: torch.dtype) -> torch.Tensor:
        start, size = self._records.get_record_offset(name), count * dtype.itemsize
        if start % dtype.itemsize or start + size > self._file.nbytes():
            return cast(torch.Tensor, self._records.get_storage_from_record(name, count, dtype))
        return torch.empty(0, dtype=dtype).set_(self._file[start : start + size])


class _Reader(PT2ArchiveReader):
    """Edits what torch reads. `torch.export.load` would need the exporter's device, and the exporter's libraries."""

    def __init__(self, path: Path, device: torch.device, can_map: bool) -> None:
        super().__init__(str(path))
        if can_map:
            self.archive_file = cast(Any, _MappedRecords(self.archive_file, path))
        self._device = device
        self.paths: tuple[list[TreePath], list[TreePath]] = ([], [])
        self.exported_on = _HOST.type

    def read_bytes(self, name: str) -> bytes:
        if name.startswith("data/sample_inputs/"):
            return b""
        content = super().read_bytes(name)
        if not name.endswith(".json"):
            return content
        document = json.loads(content, object_hook=partial(self._moved, self._device if name == _PROGRAM else _HOST))
        if name == _PROGRAM:
            self.paths = _take_paths(document["graph_module"])
        return json.dumps(document).encode()

    def _moved(self, device: torch.device, found: dict[str, Any]) -> Mapping[str, Any]:
        if found.keys() != {"type", "index"}:
            return found
        if found["type"] != _HOST.type:
            self.exported_on = found["type"]
        return {"type": device.type, "index": device.index}


def read_program(path: Path, device: str) -> Program:
    """The graph is for `device`. The weights stay on the host, and in the file if they can, until they are `placed`."""
    if not zipfile.is_zipfile(path):
        raise Cause.BAD_REQUEST.error(
            f"cannot read {path.name}: it is not an archive from torch.export.save or torch.jit.save"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            if _PROGRAM_BEFORE_2_8 in archive.namelist():
                raise _other_format(path, "that of torch 2.7 and earlier")
            weights = (each for each in archive.infolist() if _WEIGHT.search(each.filename))
            can_map = all(each.compress_type == zipfile.ZIP_STORED for each in weights)
        reader = _Reader(path, torch.device(device), can_map)
        if str(reader.archive_version()) != ARCHIVE_VERSION_VALUE:
            raise _other_format(path, f"version {reader.archive_version()}")
        if _PROGRAM not in reader.get_file_names():
            raise Cause.NOT_OFFERED.error(
                f"{path.name} holds no exported program; AOTInductor packages are not served, only torch.export.save's"
            )
        return Program(_load_exported_programs(reader, [_PROGRAM], None)["model"], *reader.paths, reader.exported_on)
    except (OdlaError, MemoryError):
        raise
    except Exception as failure:  # torch has no one class for a file that it cannot read
        reason = first_line(failure.__cause__ or failure)
        raise device_fault(failure) or Cause.BAD_REQUEST.error(
            f"torch {torch.__version__} cannot read {path.name} as a file from torch.export.save: {reason}"
        ) from None


def placed(values: Mapping[Node, Any], device: str, in_place: bool = False) -> dict[Node, Any]:
    """With each tensor copied to the device, unless it is there and may stay `in_place`. Tied weights stay tied."""
    copies: dict[int, torch.UntypedStorage] = {}

    def place(value: Any) -> Any:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
            return value.detach().to(device) if isinstance(value, torch.Tensor) else value
        storage = value.untyped_storage()
        if value.is_quantized or not storage.nbytes():
            return value.detach().to(device)
        if (address := storage.data_ptr()) not in copies:
            flat = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
            copies[address] = flat.to(device, copy=not in_place).untyped_storage()
        empty = torch.empty(0, dtype=value.dtype, device=device)
        return empty.set_(copies[address], value.storage_offset(), value.shape, value.stride())

    try:
        return {node: place(value) for node, value in values.items()}
    except RuntimeError as failure:
        raise device_fault(failure) or failure from None


def _other_format(path: Path, which: str) -> OdlaError:
    return Cause.BAD_REQUEST.error(
        f"the archive format of {path.name} is {which}; export the model again with torch {torch.__version__}"
    )


def _take_paths(module: dict[str, Any]) -> tuple[list[TreePath], list[TreePath]]:
    """Where each input and output lies in its containers, which are then taken out of the document."""
    call = module["module_call_graph"][0]["signature"]
    for entry in module["module_call_graph"]:
        entry["signature"] = None
    fields = {name: found["field_names"] for name, found in module.get("treespec_namedtuple_fields", {}).items()}
    positional, by_keyword = json.loads(call["in_spec"])[1]["children_spec"]
    count = len(positional["children_spec"])
    names = [*(call.get("forward_arg_names") or [f"input{at}" for at in range(count)])[:count]]
    names += _keys(by_keyword, fields) or []
    inputs = [
        tree_path
        for at, argument in enumerate(positional["children_spec"] + by_keyword["children_spec"])
        for tree_path in _paths(argument, fields, (Step(at, names[at]),))
    ]
    return inputs, list(_paths(json.loads(call["out_spec"])[1], fields, ()))


def _paths(tree: dict[str, Any], fields: Mapping[str, list[str]], tree_path: TreePath) -> Iterator[TreePath]:
    if tree["type"] is None:
        yield tree_path
        return
    keys = _keys(tree, fields)
    for position, child in enumerate(tree["children_spec"]):
        yield from _paths(child, fields, (*tree_path, Step(position, keys[position] if keys else None)))


def _keys(tree: dict[str, Any], fields: Mapping[str, list[str]]) -> list[Any] | None:
    context = tree["context"]
    if tree["type"] == "collections.namedtuple":
        context = fields.get(context)
    elif isinstance(context, dict):
        context = context.get("dict_context")
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # a dataclass lists its fields, and then those that are None
    return context if isinstance(context, list) and len(context) == len(tree["children_spec"]) else None
