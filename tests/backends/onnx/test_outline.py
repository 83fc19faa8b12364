import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tensorpier import InvalidRequestError
from tensorpier_server.spec.onnx_outline import EditableModel, external_files, read_outline

LARGE = np.arange(4000, dtype=np.float32).reshape(40, 100)


def model_of(nodes=(), initializers=(), **graph_fields):
    return helper.make_model(helper.make_graph(list(nodes), "g", [], [], list(initializers), **graph_fields))


def outline_of(model, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return read_outline(path)


def without_data(tensor):
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)


def external(name, location):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[2], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value="0")
    return tensor


def constant(tensor):
    return helper.make_node("Constant", [], ["c"], value=tensor)


def in_subgraph(tensor):
    branch = model_of([constant(tensor)], [tensor]).graph
    return model_of([helper.make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)])


def in_function(tensor):
    model = model_of()
    model.functions.append(helper.make_function("local", "f", [], ["c"], [constant(tensor)], []))
    return model


def in_sparse_initializer(tensor):
    indices = numpy_helper.from_array(np.array([0, 1]))
    return model_of(sparse_initializer=[helper.make_sparse_tensor(tensor, indices, [9000])])


PLACES = {
    "initializer": lambda tensor: model_of(initializers=[tensor]),
    "constant": lambda tensor: model_of([constant(tensor)]),
    "subgraph": in_subgraph,
    "function": in_function,
    "sparse": in_sparse_initializer,
}
ENCODINGS = {
    "raw": numpy_helper.from_array(LARGE, "w"),
    "floats": helper.make_tensor("w", TensorProto.FLOAT, LARGE.shape, LARGE.ravel().tolist()),
    "int64s": helper.make_tensor("w", TensorProto.INT64, [4000], range(4000)),
    "strings": helper.make_tensor("w", TensorProto.STRING, [4000], [b"word"] * 4000),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("tensor", ENCODINGS.values(), ids=ENCODINGS)
def test_a_large_tensor_loses_its_data_and_nothing_else_changes(place, tensor, tmp_path):
    assert outline_of(place(tensor), tmp_path) == place(without_data(tensor))


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("tensor", ENCODINGS.values(), ids=ENCODINGS)
def test_an_edited_model_is_written_with_the_weights_that_it_never_parsed(place, tensor, tmp_path):
    model = place(tensor)
    model.graph.initializer.append(numpy_helper.from_array(-LARGE, "other"))
    onnx.save(model, tmp_path / "model.onnx")
    editable = EditableModel(tmp_path / "model.onnx")
    assert editable.model.ByteSize() < 1000
    for each in (model, editable.model):
        each.graph.node.insert(0, helper.make_node("Neg", ["a"], ["b"]))
        each.graph.initializer[-1].name = "renamed"
    with (tmp_path / "edited.onnx").open("wb") as file:
        editable.write(file)
    assert onnx.load(tmp_path / "edited.onnx") == model


def test_small_tensors_and_long_attributes_are_kept(tmp_path):
    small = numpy_helper.from_array(np.array([0, -1, 12, 32]), "shape")
    trees = helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], nodes_values=LARGE.ravel().tolist())
    model = model_of([constant(small), trees], [small], doc_string="long " * 2000)
    assert outline_of(model, tmp_path) == model


def test_external_data_is_not_read(tmp_path):
    model = model_of(initializers=[external("w", "missing.bin")])
    assert outline_of(model, tmp_path) == model


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_external_files_are_found_wherever_a_tensor_can_be(place, tmp_path):
    assert external_files(outline_of(place(external("w", "weights.bin")), tmp_path)) == ["weights.bin"]


def test_external_files_are_listed_once_each():
    tensors = [external("a", "one.bin"), ENCODINGS["raw"], external("b", "../two.bin"), external("c", "one.bin")]
    assert external_files(model_of(initializers=tensors)) == ["one.bin", "../two.bin"]


def nested_graphs(depth):
    model = model_of(doc_string="long " * 2000)
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add().attribute.add().g
    graph.doc_string = "long " * 2000
    return model.SerializeToString()


BROKEN = {
    "empty": b"",
    "text": b"version https://git-lfs.example/spec/v1\n",
    "zeros": bytes(100),
    "endless number": b"\x08" + b"\xff" * 20,
    "truncated": model_of(initializers=[ENCODINGS["raw"]]).SerializeToString()[:-500],
    "broken inside": b"\x3a\x02\x0a\x7f",
    "too deep": nested_graphs(40),
}


@pytest.mark.parametrize("content", BROKEN.values(), ids=BROKEN)
def test_a_file_that_is_not_protobuf_is_refused(content, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    with pytest.raises(InvalidRequestError, match="not an ONNX model"):
        read_outline(path)


@given(position=st.integers(0, 60), byte=st.integers(0, 255))
def test_a_damaged_file_gives_a_model_or_a_value_error(position, byte, tmp_path_factory):
    content = bytearray(in_subgraph(ENCODINGS["raw"]).SerializeToString())
    content[position] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content)
    try:
        assert isinstance(read_outline(path), onnx.ModelProto)
    except InvalidRequestError as error:
        assert "not an ONNX model" in str(error)
