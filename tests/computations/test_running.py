"""Computations give what their steps give when called one by one."""

import asyncio
import random

import numpy as np
import pytest

import tensorpier
from tensorpier import OdlaStatus, _requests
from tests.ops.vector_cases import load_cases
from tests.support.keyed_server import refusal

SCORES = np.array([[1, 9, 3, 7], [8, 2, 6, 4]], np.float32)


def best_two(pier, x):
    (positive,) = pier.run_op("relu", [x])
    doubled = pier.infer("scale", {"x": positive}, version=2)["y"]
    values, indices = pier.run_op("topk", [doubled], {"k": 2})
    return {"values": values, "indices": indices}


def building(steps, dtype=np.float32, shape=(None, 4)):
    return lambda graph: steps(graph, graph.argument("x", dtype, shape))


def assert_same(got, due):
    assert list(got) == list(due)
    for name in due:
        np.testing.assert_array_equal(got[name], due[name], strict=True)


def test_ops_and_a_model_run_in_one_request(pier):
    with pier.computation(building(best_two)) as computation:
        assert computation.outputs == [
            {"name": "values", "datatype": "FP32", "shape": [-1, 2]},
            {"name": "indices", "datatype": "INT32", "shape": [-1, 2]},
        ]
        before = pier.usage()[0]["requests"]
        found = computation.run({"x": SCORES.tolist()})
        assert pier.usage()[0]["requests"] == before + 1
    assert found["values"].tolist() == [[18, 14], [16, 12]]
    assert found.device_seconds > 0
    assert_same(found, best_two(pier, SCORES))
    assert "unknown computation" in refusal(OdlaStatus.FILE_NOT_EXIST, computation.run, {"x": SCORES})


def test_the_async_client_has_the_same_calls(server, door, tmp_path):
    async def use():
        async with tensorpier.AsyncClient(server.url(door)) as pier:
            async with await pier.computation(building(best_two)) as computation:
                await computation.save(tmp_path / "best.computation")
            async with await pier.computation(tmp_path / "best.computation") as opened:
                return await opened.run({"x": SCORES}, outputs=["indices"])

    assert_same(asyncio.run(use()), {"indices": np.array([[1, 3], [0, 2]], np.int32)})


def test_steps_that_the_wanted_outputs_do_not_need_are_left_out(pier):
    def steps(graph, x):
        (outside,) = graph.run_op("gather", [x, np.array([99])], {"axis": 0}, name="pick")
        return {"fine": graph.run_op("relu", [x])[0], "outside": outside, "same": x, "seven": np.int32(7)}

    with pier.computation(building(steps)) as computation:
        due = {"fine": SCORES, "same": SCORES, "seven": np.array(7, np.int32)}
        assert_same(computation.run({"x": SCORES}, outputs=list(due)), due)
        assert refusal(OdlaStatus.INVALID_PARAM, computation.run, {"x": SCORES}).startswith("step 'pick': gather")


def test_a_computation_can_be_a_step(pier, tmp_path):
    with pier.computation(building(best_two)) as inner, pier.put(SCORES) as resident:

        def twice(graph, x):
            return graph.infer(inner.id, {"x": graph.infer("rows", {"x": x})["y"]}, outputs="values")

        assert "by its .id" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, inner, {"x": SCORES})
        with pier.computation(building(twice)) as outer:
            mapped = pier.map(outer.id, [{"x": SCORES[:1]}, {"x": SCORES[1:]}])
            assert [found["values"].tolist() for found in mapped] == [[[18, 14]], [[16, 12]]]
            assert outer.run({"x": resident})["values"].tolist() == [[18, 14], [16, 12]]
            assert "call it by name" in refusal(OdlaStatus.INVALID_PARAM, outer.save, tmp_path / "outer.computation")


def test_rest_alone_will_do(server):
    steps = [  # in any order
        {"op": "topk", "inputs": ["sum"], "outputs": ["v", "i"], "params": {"k": 1}},
        {"model": "pair", "inputs": {"a": "x", "b": "bias"}, "outputs": {"sum": "sum"}},
    ]
    body = {
        "computation": {
            "arguments": [{"name": "x", "datatype": "fp32", "shape": [None, 3]}],
            "steps": steps,
            "outputs": {"best": "i"},
        },
        "constants": [{"name": "bias", "datatype": "FP32", "shape": [1, 3], "data": [[0, 0, 5]]}],
    }
    path = f"/v1/computations/{server.http('POST', '/v1/computations', body).json()['id']}"
    inputs = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [3, 2, 1]}]}
    assert server.http("POST", f"{path}/run", inputs).json()["outputs"][0]["data"] == [2]
    assert server.http("DELETE", path).code == 200
    assert server.http("POST", f"{path}/run", inputs).code == 404
    assert server.http("POST", "/v1/computations/rows/run", inputs).code == 404


def random_steps(seed, width):
    """Device ops and host ops on square matrices, with values that are used many times, once or never."""

    def steps(pier, x):
        draw, values = random.Random(seed), [x]
        weights = np.random.default_rng(seed).integers(-1, 2, (width, width)).astype(np.float32)
        for _ in range(12):
            a, b = draw.choice(values), draw.choice(values[-2:])
            op, inputs, params = draw.choice(
                [
                    ("relu", [b], {}),
                    ("softmax", [b], {}),
                    ("fully_connected", [b, weights], {}),
                    ("swiglu", [a, b], {}),
                    ("gather", [a, np.arange(width)[::-1]], {"axis": 0}),
                    ("topk", [b], {"k": width}),
                ]
            )
            values.append(pier.run_op(op, inputs, params)[0])
        return {f"y{number}": draw.choice(values[-6:]) for number in range(3)}

    return steps


@pytest.mark.parametrize(("seed", "width"), [(0, 4), (1, 4), (2, 4), (3, 300), (4, 600)])
def test_random_graphs_agree_with_single_calls(on_device, seed, width):
    x, steps = np.random.default_rng(seed).standard_normal((width, width), np.float32), random_steps(seed, width)
    due = steps(on_device, x)
    held = on_device.usage()[0]["memory_bytes"]
    with on_device.computation(building(steps, shape=(None, width))) as computation:
        for keep in (False, False, True):
            got = computation.run({"x": x}, keep=keep)
            for name in due:
                np.testing.assert_allclose(got[name].numpy() if keep else got[name], due[name], rtol=1e-4, atol=1e-5)
        for resident in got.values():
            resident.free()
    assert on_device.usage()[0]["memory_bytes"] <= held


def test_a_step_changes_a_resident_cache_and_no_other(on_device, tmp_path):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 1, 4), np.float32)
    empty = np.zeros((2, 3, 4), np.float32)

    def build(graph):
        k_cache, v_cache = graph.argument("k_cache", np.float32, empty.shape), graph.constant(empty)
        (before,) = graph.run_op("rearrange", [k_cache])
        graph.run_op("attention", [q, k, v, k_cache, v_cache], {"pos": 1})
        return {"before": before, "k": graph.run_op("rearrange", [k_cache])[0], "v": v_cache}

    written = empty.copy()
    written[:, 1:2] = k
    with on_device.computation(build) as computation, on_device.put(empty) as cache:
        assert_same(computation.run({"k_cache": empty}), {"before": empty, "k": empty, "v": empty})
        assert_same(computation.run({"k_cache": cache}), {"before": empty, "k": written, "v": empty})
        np.testing.assert_array_equal(cache.numpy(), written)
        with on_device.computation(lambda graph: {"y": graph.run_op("attention", [q, k, v, cache, empty])[0]}) as tied:
            assert "make it an argument" in refusal(OdlaStatus.INVALID_PARAM, tied.save, tmp_path / "tied.computation")


def test_a_computation_that_writes_is_not_left_out_as_a_step(on_device):
    q, empty = np.ones((2, 1, 4), np.float32), np.zeros((2, 3, 4), np.float32)

    def attend(graph):
        return {"y": graph.run_op("attention", [q, q, q, graph.argument("cache", np.float32), empty])[0]}

    def for_its_effect(graph):
        graph.infer(inner.id, {"cache": cache})
        return {"one": np.float32(1)}

    with on_device.computation(attend) as inner, on_device.put(empty) as cache:
        with on_device.computation(for_its_effect) as outer:
            outer.run({})
        assert cache.numpy()[:, 0].tolist() == q[:, 0].tolist()


def test_equal_arrays_are_one_constant(server):
    q, empty = np.ones((2, 1, 4), np.float32), np.zeros((2, 3, 4), np.float32)

    def steps(pier, x):
        weights = np.eye(4, dtype=np.float32)
        for turn in range(6):
            weights *= 1 + (turn == 3)
            (x,) = pier.run_op("fully_connected", [x, weights])
        return {"y": x, "attended": pier.run_op("attention", [q, q, q, empty, empty])[0]}

    with server.client("http") as pier:
        before = pier.usage()[0]["memory_bytes"]
        with pier.computation(building(steps)) as computation:
            assert pier.usage()[0]["memory_bytes"] - before <= 2 * 64 + q.nbytes + empty.nbytes
            assert_same(computation.run({"x": SCORES}), steps(pier, SCORES))


def test_a_repeated_op_is_asked_about_once(server, monkeypatch):
    asked, ask = [], _requests.op_dtypes
    monkeypatch.setattr(_requests, "op_dtypes", lambda *question: asked.append(question) or ask(*question))

    def steps(graph, x):
        for _ in range(20):
            (x,) = graph.run_op("rearrange", [x])
        (half,) = graph.run_op("rearrange", [SCORES.astype(np.float16)])
        assert (x.dtype, half.dtype) == (np.float32, np.float16)
        return {"y": x}

    with server.client("http") as pier:
        pier.computation(building(steps)).free()
    assert len(asked) == 2


@pytest.mark.slow
@pytest.mark.parametrize("free", [0, 1, 32], ids=["definite", "free rows", "all free"])
def test_the_checks_pass_every_vector_and_foretell_its_shapes(server, free):
    with server.client("http") as pier:
        for case in load_cases():

            def build(graph, case=case):
                inputs = [
                    graph.argument(str(at), x.dtype, [-1] * len(x.shape[:free]) + [*x.shape[free:]])
                    for at, x in enumerate(case.inputs)
                ]
                return {str(at): value for at, value in enumerate(graph.run_op(case.op, inputs, case.params))}

            with pier.computation(build) as computation:
                case.check(list(computation.run({str(at): x for at, x in enumerate(case.inputs)}).values()))
            for spec, due in zip(computation.outputs, case.outputs, strict=True):
                sizes = zip(spec["shape"], due.shape, strict=True)
                assert spec["shape"] == [-1] or all(told in (-1, size) for told, size in sizes), case
