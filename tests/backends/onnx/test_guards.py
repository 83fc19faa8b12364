"""An index out of range is refused with the name of its input, and one in range gives ONNX Runtime's own result."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.backends.onnx import guards, providers
from tests.support.arrays import floats
from tests.support.keyed_server import refusal
from tests.support.onnx_models import FLOAT, INT64, TABLE, lookup, model, node, value, weighty
from tests.support.onnx_runners import CPU, load_file, load_model, run
from tests.support.torch_models import TORCH_CPU

INT32, BOOL = TensorProto.INT32, TensorProto.BOOL
MICROSOFT = "com.microsoft"


def build(nodes, inputs, opset=21, **constants):
    """Its inputs are those of these arrays, with free sizes, and its output is `y`."""
    declared = [value(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim) for name, x in inputs.items()]
    built = model(nodes, declared, [value("y", FLOAT, None)], **constants)
    built.opset_import[0].version = opset
    built.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return built


def unguarded(built, **inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(built.SerializeToString(), options).run(["y"], inputs)[0]


def refused(runner, **inputs):
    return refusal(OdlaStatus.INVALID_PARAM, run, runner, **inputs)


def draw_lookup(chance):
    """A node, its inputs, and the size of the axis that each index addresses."""
    op = chance.choice(["Gather", "GatherElements", "ScatterElements", "GatherND", "ScatterND"])
    data = floats(*(chance.randint(1, 4) for _ in range(3)))
    if op.endswith("ND"):
        skipped = chance.randint(0, 1) * (op == "GatherND")
        sizes = np.array(data.shape[skipped : skipped + chance.randint(1, 2)])
        attributes, shape = {"batch_dims": 1} if skipped else {}, (len(data) if skipped else 1, len(sizes))
        updates, opset = floats(1, *data.shape[len(sizes) :]), chance.choice([13, 21])
    else:
        axis = chance.randint(-3, 2)
        shape = chance.choice([(), (0,), (3,), (2, 2)]) if op == "Gather" else (1, 1, 1)
        attributes, sizes, updates = {"axis": axis}, data.shape[axis], floats(1, 1, 1)
        opset = chance.choice([11, 13, 21, *[7, 9] * (op == "Gather")])
    dtype = np.int64 if op.endswith("ND") else chance.choice([np.int32, np.int64])
    inputs = {"data": data, "at": np.zeros(shape, dtype), **({"new": updates} if "Scatter" in op else {})}
    return node(op, list(inputs), ["y"], **attributes), inputs, np.broadcast_to(sizes, shape), opset


@pytest.mark.parametrize("seed", range(60))
def test_exactly_the_indices_out_of_range_are_refused(seed, tmp_path):
    chance = random.Random(seed)
    looking, inputs, sizes, opset = draw_lookup(chance)
    constants = {"data": inputs.pop("data")} if chance.random() < 0.5 else {}
    built = build([looking], inputs, opset, **constants)
    if sizes.ndim and chance.random() < 0.5:
        next(each for each in built.graph.input if each.name == "at").type.tensor_type.shape.dim[
            -1
        ].dim_value = sizes.shape[-1]
    runner, at = load_model(built, tmp_path), inputs["at"]
    for edge in (sizes - 1, -sizes, 0):
        at[...] = edge
        np.testing.assert_array_equal(run(runner, **inputs)["y"], unguarded(built, **inputs), strict=True)
    for place in np.ndindex(at.shape):
        for bad in (sizes[place], -sizes[place] - 1, np.iinfo(at.dtype).max, np.iinfo(at.dtype).min):
            at[place] = bad
            message = refused(runner, **inputs)
            assert message.startswith(f"input 'at' gives a {looking.op_type} node") and "out of range" in message
            assert f"index {bad}," in message or abs(int(bad)) > 2**53
        at[place] = 0


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


ONES = np.ones(4, np.float32)
EMBED = node(
    "EmbedLayerNormalization",
    ["ids", "kinds", "table", "table", "table", "ones", "ones", "", "places"],
    ["y", "mask"],
    domain=MICROSOFT,
)
KIN = {
    "embedding": (EMBED, {name: ints([0, 9], dtype=np.int32) for name in ("ids", "kinds", "places")}, {"ones": ONES}),
    "rotary": (
        node("RotaryEmbedding", ["x", "places", "table", "table"], ["y"], domain=MICROSOFT),
        {"places": ints([0, 9])},
        {"x": floats(1, 1, 2, 8)},
    ),
    "regions": (
        node("RoiAlign", ["x", "boxes", "images"], ["y"]),
        {"images": ints(0, 9)},
        {"x": floats(10, 1, 2, 2), "boxes": floats(2, 4)},
    ),
    "loss": (
        node("SoftmaxCrossEntropyLoss", ["x", "labels"], ["y"], ignore_index=-100),
        {"labels": ints(-100, 9)},
        {"x": floats(2, 10)},
    ),
}


@pytest.mark.parametrize(("looking", "inputs", "constants"), KIN.values(), ids=KIN)
def test_operators_with_a_lookup_inside_are_guarded(looking, inputs, constants, tmp_path):
    built = build([looking], inputs, table=TABLE, **constants)
    runner = load_model(built, tmp_path)
    np.testing.assert_array_equal(run(runner, **inputs)["y"], unguarded(built, **inputs))
    for name, good in inputs.items():
        for bad in (10, -1):
            message = refused(runner, **inputs | {name: np.where(good == 9, bad, good)})
            assert message.startswith(f"input {name!r} gives") and f"index {bad}," in message


GATHER = node("Gather", ["table", "ids"], ["found"])


def in_a_branch():
    taken = helper.make_graph([GATHER], "taken", [], [value("found", FLOAT, None)])
    other = helper.make_graph([node("Identity", ["table"], ["all"])], "other", [], [value("all", FLOAT, None)])
    return [node("If", ["wanted"], ["y"], then_branch=taken, else_branch=other)]


def in_a_branch_that_is_inlined():
    nodes = in_a_branch()
    nodes[0].input[0] = "always"
    return nodes


def in_a_loop():
    inputs = [value("step", INT64, []), value("go_on", BOOL, [])]
    nodes = [node("Identity", ["go_on"], ["still"]), *in_a_branch()]
    nodes[-1].output[0] = "chosen"
    body = helper.make_graph(nodes, "body", inputs, [value("still", BOOL, []), value("chosen", FLOAT, None)])
    return [node("Loop", ["two", ""], ["y"], body=body)]


def in_a_scan():
    inner = node("Gather", ["table", "id"], ["found"])
    body = helper.make_graph([inner], "body", [value("id", INT64, [])], [value("found", FLOAT, None)])
    return [node("Scan", ["ids"], ["y"], body=body, num_scan_inputs=1)]


def in_a_function():
    return [node("outer", ["table", "ids"], ["y"], domain="local")]


def computed_and_out_of_order():
    spread = [node("Expand", ["doubled", "wide"], ["spread"]), node("Mul", ["ids", "two"], ["doubled"])]
    return [node("Gather", ["table", "spread"], ["y"]), *spread]


def in_a_sequence():
    nodes = [node("SplitToSequence", ["table"], ["rows"]), node("ReduceMax", ["ids"], ["last"], keepdims=0)]
    return [*nodes, node("SequenceAt", ["rows", "last"], ["y"])]


def with_functions(built):
    inner = node("Gather", ["t", "i"], ["o"])
    inner.attribute.append(helper.make_attribute_ref("axis", onnx.AttributeProto.INT, ref_attr_name="along"))
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
    call = node("inner", ["t", "i"], ["o"], domain="local")
    default = helper.make_attribute("along", 0)
    built.functions.append(helper.make_function("local", "outer", ["t", "i"], ["o"], [call], opsets))
    built.functions.append(helper.make_function("local", "inner", ["t", "i"], ["o"], [inner], opsets, [], [default]))
    built.opset_import.append(opsets[1])
    return built


@pytest.mark.parametrize(
    "nodes",
    [
        in_a_branch,
        in_a_branch_that_is_inlined,
        in_a_loop,
        in_a_scan,
        in_a_function,
        computed_and_out_of_order,
        in_a_sequence,
    ],
)
def test_the_input_is_named_wherever_the_lookup_is(nodes, tmp_path):
    inputs = {"ids": ints(1, 4), "wanted": np.array(True)}
    built = with_functions(build(nodes(), inputs, table=TABLE, two=np.int64(2), wide=ints(3, 2), always=np.True_))
    runner = load_model(built, tmp_path)
    np.testing.assert_array_equal(run(runner, **inputs)["y"], unguarded(built, **inputs))
    message = refused(runner, **inputs | {"ids": ints(1, 10)})
    assert "input 'ids'" in message and "wanted" not in message
    assert message.startswith("input 'ids' gives a Gather node") or nodes is in_a_sequence


def test_a_functions_default_attribute_is_kept(tmp_path):
    built = with_functions(build(in_a_function(), {"ids": ints(3)}, table=TABLE))
    built.functions[1].attribute_proto[0].i = 1
    runner = load_model(built, tmp_path)
    np.testing.assert_array_equal(run(runner, ids=ints(3))["y"], TABLE[:, [3]])
    assert "size 4" in refused(runner, ids=ints(4))


def test_a_branch_that_is_not_taken_refuses_nothing(tmp_path):
    inputs = {"ids": ints(99), "wanted": np.array(False)}
    runner = load_model(build(in_a_branch(), inputs, table=TABLE), tmp_path)
    np.testing.assert_array_equal(run(runner, **inputs)["y"], TABLE)


def test_an_input_longer_than_a_table_of_positions_is_refused(tmp_path):
    nodes = [
        node("Shape", ["ids"], ["shape"]),
        node("Gather", ["shape", "zero"], ["length"]),
        node("Range", ["zero", "length", "one"], ["places"]),
        node("Gather", ["table", "places"], ["y"]),
    ]
    runner = load_model(build(nodes, {"ids": ints(0)}, table=TABLE, zero=np.int64(0), one=np.int64(1)), tmp_path)
    assert len(runner.guards.flagged) == 1
    np.testing.assert_array_equal(run(runner, ids=np.zeros(10, np.int64))["y"], TABLE)
    assert refused(runner, ids=np.zeros(11, np.int64)).startswith("the shape of input 'ids' gives")


def test_an_index_into_an_empty_axis_names_its_input(tmp_path):
    inputs = {"table": floats(0, 4), "ids": ints(0)}
    assert "input 'ids'" in refused(
        load_model(build([node("Gather", list(inputs), ["y"])], inputs), tmp_path), **inputs
    )


def test_a_bound_run_leaves_the_check_until_the_device_has_finished(tmp_path):
    runner = load_model(lookup(), tmp_path, TORCH_CPU)
    assert list(run(runner, ids=torch.tensor([9]))) == ["vectors"]
    message = refused(runner, ids=torch.tensor([1, 10]))
    assert message == "input 'ids' gives a Gather node the index 10, which is out of range for an axis of size 10"


@pytest.mark.parametrize("weights", ["inside", "beside"])
def test_a_guarded_model_finds_its_weights(weights, tmp_path):
    path = tmp_path / "model/model.onnx"
    path.parent.mkdir()
    onnx.save(weighty(1, 7), path, save_as_external_data=weights != "inside", location="weights")
    runner = load_file(path)
    assert run(runner, ids=ints(2**18 - 1))["y"] == 7
    assert "input 'ids'" in refused(runner, ids=ints(2**18))


@pytest.mark.parametrize("name", ["../weights", "{tmp_path}/weights"])
def test_a_guarded_model_reads_nothing_outside_its_folder(name, tmp_path):
    onnx.save(built := weighty(1, 7), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    built.graph.initializer[0].external_data[0].value = name.format(tmp_path=tmp_path)
    (path := tmp_path / "inner/model.onnx").parent.mkdir()
    path.write_bytes(built.SerializeToString())
    assert "path validation failed" in refusal(OdlaStatus.INVALID_PARAM, load_file, path)


def test_a_model_that_cannot_be_guarded_serves_only_where_the_kernels_check(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(guards, "add_guards", lambda _: 1 / 0)
    assert "out of data bounds" in refused(load_model(lookup(), tmp_path), ids=ints(10))
    assert "without index guards" in caplog.text
    monkeypatch.setitem(providers._PROVIDERS, "nvidia", providers.provider_for(CPU))
    with pytest.raises(OdlaError, match="indices cannot be checked"):
        load_model(lookup(), tmp_path, CPU._replace(kind="nvidia"))


def optimised_ops(monkeypatch, folder, load):
    """Those of the last session that `load` creates."""

    def saving(model, options, **more):
        options.optimized_model_filepath = str(folder / "optimised.onnx")
        return real(model, options, **more)

    real = onnxruntime.InferenceSession
    with monkeypatch.context() as patch:
        patch.setattr(onnxruntime, "InferenceSession", saving)
        loaded = load()
    return loaded, Counter(each.op_type for each in onnx.load(folder / "optimised.onnx").graph.node)


def test_an_embedding_is_still_fused(tmp_path, monkeypatch):
    nodes = [
        node("Gather", ["table", "ids"], ["words"]),
        node("Gather", ["table", "kinds"], ["kind"]),
        node("Add", ["words", "placed"], ["both"]),
        node("Add", ["both", "kind"], ["sum"]),
        node("LayerNormalization", ["sum", "ones", "ones"], ["normal"]),
        node("Attention", ["normal", "project", "bias"], ["attended"], domain=MICROSOFT, num_heads=1),
        node("Add", ["attended", "normal"], ["y"]),
    ]
    inputs = [value(name, INT64, [1, 3]) for name in ("ids", "kinds")]
    constants = {"placed": floats(1, 3, 4), "ones": ONES, "project": floats(4, 12), "bias": floats(12)}
    built = model(nodes, inputs, [value("y", FLOAT, None)], table=np.sin(TABLE), **constants)
    built.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    runner, ops = optimised_ops(monkeypatch, tmp_path, lambda: load_model(built, tmp_path))
    assert ops["EmbedLayerNormalization"] == 1
    kinds = ints([0, 1, 0])
    np.testing.assert_array_equal(
        run(runner, ids=ints([1, 2, -1]), kinds=kinds)["y"], unguarded(built, ids=ints([1, 2, 9]), kinds=kinds)
    )
    assert refused(runner, ids=ints([1, 2, 10]), kinds=kinds).startswith("input 'ids'")


@pytest.mark.slow
def test_minilm_keeps_its_fusions_and_its_results(tmp_path, monkeypatch):
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session, before = optimised_ops(monkeypatch, tmp_path, lambda: onnxruntime.InferenceSession(path, options))
    runner, after = optimised_ops(monkeypatch, tmp_path, lambda: load_file(path))
    assert before <= after and (after - before).total() <= 40
    ids = ints([101, 30521, 102])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    np.testing.assert_array_equal(*run(runner, **inputs).values(), *session.run(None, inputs))
    assert refused(runner, **inputs | {"input_ids": ids + 1}).startswith("input 'input_ids' gives")
    assert refused(runner, **inputs | {"token_type_ids": ids}).startswith("input 'token_type_ids' gives")


def test_a_function_that_calls_itself_is_refused(tmp_path):
    built = with_functions(build(in_a_function(), {"ids": ints(3)}, table=TABLE))
    built.functions[1].node.append(node("outer", ["t", "i"], ["again"], domain="local"))
    refusal(OdlaStatus.INVALID_PARAM, load_model, built, tmp_path)


def test_a_guarded_model_with_a_wrong_byte_loads_or_is_refused(tmp_path):
    inputs = {"ids": ints(1), "wanted": np.array(True)}
    nodes = [*in_a_branch(), node("outer", ["table", "ids"], ["unused"], domain="local")]
    whole = with_functions(build(nodes, inputs, table=TABLE[:2, :1])).SerializeToString()
    chance, path, refusals = random.Random(0), tmp_path / "model.onnx", 0
    for position in chance.sample(range(len(whole)), 150):
        path.write_bytes(whole[:position] + chance.randbytes(1) + whole[position + 1 :])
        try:
            load_file(path, uploaded=frozenset())
        except OdlaError as failure:
            refusals += 1
            assert "tensorpier_" not in str(failure)  # the error is about the model's nodes, and not ours
    assert 0 < refusals < 150


def test_a_constant_index_beyond_a_short_input_is_refused(tmp_path):
    built = build([node("Gather", ["x", "third"], ["y"], axis=1)], {"x": floats(2, 3)}, third=np.int64(2))
    runner = load_model(built, tmp_path)
    np.testing.assert_array_equal(run(runner, x=floats(2, 3))["y"], floats(2, 3)[:, 2])
    assert refused(runner, x=floats(2, 2)).startswith("the shape of input 'x' gives a Gather node the index 2,")
    built.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    assert not load_model(built, tmp_path).guards.flagged


def test_a_text_longer_than_an_embeddings_own_positions_is_refused(tmp_path):
    embed = node(EMBED.op_type, ["ids", "", "table", "table", "", "ones", "ones"], ["y", "mask"], domain=MICROSOFT)
    ids = np.ones((1, 11), np.int32)
    built = build([embed], {"ids": ids}, table=TABLE, ones=ONES)
    runner = load_model(built, tmp_path)
    np.testing.assert_array_equal(run(runner, ids=ids[:, 1:])["y"], unguarded(built, ids=ids[:, 1:]))
    assert "'ids' gives a EmbedLayerNormalization node more tokens than" in refused(runner, ids=ids)


QUANTIZED = {"w": np.ones((4, 12), np.uint8), "b": floats(12), "scale": np.float32(1)}
CRASH_IF_EMPTY = {
    "LSTM": (node("LSTM", ["x", "w", "w"], ["y"], hidden_size=4), {"w": floats(1, 16, 4)}),
    "GRU": (node("GRU", ["x", "w", "w"], ["y"], hidden_size=4), {"w": floats(1, 12, 4)}),
    "Einsum": (node("Einsum", ["x", "x"], ["y"], equation="bsd,btd->bst"), {}),
    "MultiHeadAttention": (node("MultiHeadAttention", ["x"] * 3, ["y"], domain=MICROSOFT, num_heads=1), {}),
    "QAttention": (
        node("QAttention", ["x", "w", "b", "scale", "scale"], ["y"], domain=MICROSOFT, num_heads=1),
        QUANTIZED,
    ),
}


@pytest.mark.parametrize("op", CRASH_IF_EMPTY)
def test_an_empty_tensor_never_reaches_a_kernel_that_it_would_crash(op, tmp_path):
    x = np.ones((2, 3, 4), np.uint8 if op == "QAttention" else np.float32)
    built = build([CRASH_IF_EMPTY[op][0]], {"x": x}, **CRASH_IF_EMPTY[op][1])
    runner = load_model(built, tmp_path)
    np.testing.assert_array_equal(run(runner, x=x)["y"], unguarded(built, x=x))
    for empty in (x[:0], x[:, :0], x[:, :, :0]):
        assert refused(runner, x=empty) == f"input 'x' gives a {op} node an empty tensor, which it cannot take"


def test_an_einsum_still_takes_one_empty_operand(tmp_path):
    built = build([node("Einsum", ["x", "table"], ["y"], equation="nd,kd->nk")], {"x": floats(0, 4)}, table=TABLE)
    assert run(load_model(built, tmp_path), x=floats(0, 4))["y"].shape == (0, 10)
