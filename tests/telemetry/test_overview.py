"""What the overview says of runs that are under way, of refusals, and of callers' names."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier.protocol.headers import decode_client, encode_client
from tests.support import onnx_models
from tests.support.keyed_server import key_of
from tests.support.server import Server, wait_until

ROWS = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}


def overview(server, **options):
    return server.http("GET", "/v1/overview", **options).json()


def caller(server, name):
    return next((each for each in overview(server)["callers"] if name in (each["client"], each["tenant"])), None)


def test_the_first_onnx_operator_leaves_no_unknown_target():
    with Server() as server, server.client("http") as pier:
        pier.run_op("onnx.Relu", [np.ones(1, np.float32)])
        assert [each["name"] for each in overview(server)["targets"]] == ["onnx.Relu"]


def test_a_run_has_its_share_before_it_ends_and_is_counted_once(watched):
    def spin_seconds():
        return sum(each["device_seconds"] for each in overview(watched)["targets"] if each["name"] == "spin")

    before = spin_seconds()
    with watched.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN, key=key_of("search")):
        wait_until(lambda: max(caller(watched, "search")["history"], default=0) > 0.9)
        during = caller(watched, "search")
        assert during["running"] == 1
        assert 0.1 < during["share"] < 1.01
        assert (under_way := spin_seconds()) > before + 1
    wait_until(lambda: caller(watched, "search")["running"] == 0)
    assert max(caller(watched, "search")["history"]) < 1.01
    assert spin_seconds() > under_way - 0.5


def test_only_an_admin_sees_refused_keys(watched, door):
    before = overview(watched)["refusals"]["total"]
    with watched.client(door, key="a wrong key") as stranger, pytest.raises(Exception, match="key"):
        stranger.infer("private", {"x": np.ones((1, 2), np.float32)})
    assert watched.http("POST", "/v1/ops/topk/run", ROWS, key=None).code == 401
    refusals = wait_until(lambda: (now := overview(watched)["refusals"])["total"] >= before + 2 and now)
    assert refusals["per_second"] > 0
    assert overview(watched, key=key_of("search"))["refusals"] is None


def test_the_sdks_name_is_shown_as_it_was_given(server, door):
    name = f"Zoë 100%25 用户 on {door}"
    with server.client(door, name=name) as pier:
        pier.infer("rows", {"x": np.ones((1, 4), np.float32)})
    wait_until(lambda: caller(server, name))


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_name_may_come_unescaped(server, encoding):
    name = f"Zoë at 50% in {encoding}"
    assert server.http("POST", "/v2/models/rows/infer", ROWS, {"tensorpier-client": name.encode(encoding)}).code == 200
    wait_until(lambda: caller(server, name))


@given(st.text(max_size=100))
def test_any_name_survives_its_header(name):
    header = encode_client(name)
    assert header.isascii()
    assert header.isprintable()
    assert decode_client(header.encode()) == name
