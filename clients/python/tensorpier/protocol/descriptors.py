"""The gRPC messages, in a descriptor pool of their own.

tritonclient and kserve each claim the package `inference` in protobuf's default pool, and would clash with ours.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

POOL = descriptor_pool.DescriptorPool()

_compiled = resources.files(__package__).joinpath("descriptors.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_compiled).file:
    POOL.Add(_file)


def module_contents(file_name: str) -> dict[str, Any]:
    """What a generated module would hold for this file: its descriptor, its message classes and its enums."""
    file = POOL.FindFileByName(file_name)
    classes = {name: _class_of(message) for name, message in file.message_types_by_name.items()}
    enums = {name: EnumTypeWrapper(enum) for name, enum in file.enum_types_by_name.items()}
    return {"DESCRIPTOR": file, **classes, **enums}


def _class_of(message: Any) -> type:
    """With its nested classes as attributes, which protobuf's pure-Python implementation leaves out."""
    made = message_factory.GetMessageClass(message)
    for name, nested in message.nested_types_by_name.items():
        setattr(made, name, _class_of(nested))
    return made
