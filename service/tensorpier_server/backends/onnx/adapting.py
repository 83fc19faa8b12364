"""Edits without which a model could not be served here, as scikit-learn's converters export it."""

import ctypes
import re

import onnx
from onnx import TensorProto, helper

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.onnx import editing

_MOST_LABELS = 2**18  # the engine keeps them
_IDENTITY_OPSET = 13
_DEFAULT_LOCALE = b"en_US.UTF-8"  # ONNX Runtime's
_NEUTRAL_LOCALE = b"C.UTF-8"
# These pair the dotted and the dotless i in their own way. Every other language changes case as Unicode does.
_TURKIC = re.compile(rb"(tr|az|crh|ku|tt)([_.@-]|$)", re.IGNORECASE)
_LC_CTYPE_MASK = 1

_libc = ctypes.CDLL(None)
_libc.newlocale.restype, _libc.newlocale.argtypes = ctypes.c_void_p, (ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
_libc.freelocale.argtypes = (ctypes.c_void_p,)


def class_labels(model: onnx.ModelProto) -> dict[str, tuple[str, ...]]:
    """For each output that a ZipMap makes, the label of each column of its scores."""
    labels, count = {}, 0
    for node in _zip_maps(model):
        if (count := count + _class_count(node)) > _MOST_LABELS:
            raise Cause.TOO_LARGE.error(f"its ZipMap outputs have {count} labels; the limit is {_MOST_LABELS}")
        texts = [text.decode(errors="replace") for each in node.attribute for text in each.strings]
        labels[node.output[0]] = tuple(texts or (str(number) for each in node.attribute for number in each.ints))
    return labels


def unzip_maps(model: onnx.ModelProto) -> bool:
    """Turns each output that is a map for each row into a table of the scores. Returns whether there was one."""
    graph, nodes = model.graph, _zip_maps(model)
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.value_info)}
    tables = {}
    for node in nodes:
        name, rows = node.output[0], [] if ranks.get(node.input[0]) == 1 else [None]
        tables[name] = helper.make_tensor_value_info(name, TensorProto.FLOAT, [*rows, _class_count(node)])
        node.op_type, node.domain = "Identity", ""
        del node.attribute[:]
    for value in (*graph.output, *graph.value_info):
        if value.name in tables:
            value.CopyFrom(tables[value.name])
    if nodes and not editing.opset_of(model):
        model.opset_import.append(helper.make_opsetid("", _IDENTITY_OPSET))
    return bool(nodes)


def replace_missing_locales(model: onnx.ModelProto) -> bool:
    """Gives a StringNormalizer the locale that libc always has, if the host lacks its own. Returns whether it did."""
    if any(each.ref_attr_name for node in _normalizers(model) for each in node.attribute):
        editing.inline_functions(model)
    replaced = False
    for node in _normalizers(model):
        given = next((each for each in node.attribute if each.name == "locale"), None)
        name = (given and given.s) or _DEFAULT_LOCALE
        if not _TURKIC.match(name) and not _has_locale(name) and _has_locale(_NEUTRAL_LOCALE):
            (given or node.attribute.add()).CopyFrom(helper.make_attribute("locale", _NEUTRAL_LOCALE))
            replaced = True
    return replaced


def _zip_maps(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    outputs = {value.name for value in model.graph.output}
    nodes = (node for node in model.graph.node if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap"))
    return [node for node in nodes if len(node.input) == len(node.output) == 1 and node.output[0] in outputs]


def _class_count(zip_map: onnx.NodeProto) -> int:
    return sum(len(each.strings) + len(each.ints) for each in zip_map.attribute)


def _normalizers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in editing.every_node(model) if node.op_type == "StringNormalizer"]


def _has_locale(name: bytes) -> bool:
    """`locale.setlocale` would change it for every thread."""
    if found := _libc.newlocale(_LC_CTYPE_MASK, name, None):
        _libc.freelocale(found)
    return bool(found)
