"""Cached listings follow every change, and the control routes bound what they parse."""

import contextlib
import gzip
import json
import signal

import pytest

import tensorpier
from tests.support import onnx_models, plugins
from tests.support.keyed_server import KeyedServer, key_of, refusal
from tests.support.server import Server, free_port, wait_until
from tests.support.stock_client import StockClient


@pytest.mark.slow
def test_a_user_op_that_loads_late_joins_the_list(tmp_path, threads):
    gate = tmp_path / "gate"
    waits = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
    (source,) = plugins.write(tmp_path, {"late": waits + plugins.SOURCES["naughty"]})
    ports = {"http": free_port(), "grpc": free_port()}

    def names(door):
        with contextlib.suppress(tensorpier.OdlaError), tensorpier.Client(f"{door}://127.0.0.1:{ports[door]}") as pier:
            return {op["name"] for op in pier.ops()}

    starting = threads.submit(Server, "--user-op", source, *(f"--{door}-port={port}" for door, port in ports.items()))
    try:
        before = {door: wait_until(lambda door=door: names(door)) for door in ports}
    finally:
        gate.touch()
        with starting.result():
            after = {door: names(door) for door in ports}
    for door in ports:
        assert after[door] - before[door] == {"late"}


@pytest.mark.slow
def test_a_models_documents_follow_its_reloads_and_the_tenants_rights(tmp_path):
    def described(tenant):
        """Each transport's versions and input names, from the metadata and from the config."""
        found = []
        for door in ("http", "grpc"):
            stock = StockClient(server, door, f"Bearer {key_of(tenant)}")
            metadata, config = stock.document("get_model_metadata", "m"), stock.document("get_model_config", "m")
            inputs = [each["name"] for each in metadata["inputs"]]
            assert inputs == [each["name"] for each in config.get("config", config)["input"]]
            found.append((metadata["versions"], inputs))
        assert found[0] == found[1]
        return found[0]

    onnx_models.save(onnx_models.scale(2), tmp_path / "models/m/1/model.onnx")
    onnx_models.save(onnx_models.lookup(), tmp_path / "own.onnx")
    tenants = {"operator": {"admin": True}, "search": {"upload": True, "models": ["m*"]}}
    with KeyedServer(tmp_path, tenants, models="models") as server, server.tenant("search") as search:
        assert described("search") == (["1"], ["x"])
        onnx_models.save(onnx_models.spin(), tmp_path / "models/m/2/model.onnx")
        assert server.http("POST", "/v2/repository/models/m/load").code == 200
        assert described("search") == (["1", "2"], ["steps"])
        search.upload(tmp_path / "own.onnx", name="m")
        assert (described("search"), described("operator")) == ((["1"], ["ids"]), (["1", "2"], ["steps"]))
        search.unload("m")
        assert described("search") == (["1", "2"], ["steps"])
        config = tmp_path / "config.toml"
        config.write_text(config.read_text().replace("m*", "n*"))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "the config is reloaded" in server.log())
        refusal(tensorpier.OdlaStatus.FAILURE, search.model_metadata, "m")
        assert search.models() == []


@pytest.mark.parametrize("path", ["/v1/ops", "/openapi.json"])
@pytest.mark.parametrize(("accepted", "gzipped"), [("br, GZIP;q=0.5", True), ("gzip;q=0", False), ("br", False)])
def test_a_long_document_is_gzipped_for_those_who_accept_it(server, path, accepted, gzipped):
    plain, reply = server.http("GET", path), server.http("GET", path, headers={"Accept-Encoding": accepted})
    assert (plain.headers["content-encoding"], reply.headers["content-encoding"]) == (None, "gzip" if gzipped else None)
    assert (gzip.decompress(reply.body) if gzipped else reply.body) == plain.body


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("/v1/ops/topk/shapes", {"shapes": [[]] * 2**16}, 413),
        ("/v1/ops/topk/shapes", {"shapes": [[1] * 32] * 1024}, 400),
        ("/v1/tensors/renew", {"ids": [""] * 2**17}, 413),
        ("/v1/tensors/renew", {"ids": [""] * 4096}, 200),
    ],
)
def test_a_body_with_more_values_than_any_valid_one_is_refused_unparsed(server, path, body, code):
    assert server.http("POST", path, json.dumps(body)).code == code
