"""Health, metadata, config and statistics as a stock client reads them, through both doors."""

import pytest

import tensorpier
from tests.support.arrays import floats


def integers(values):
    return [int(value) for value in values]  # protobuf's JSON quotes them


def config_of(stock, model):
    config = stock.document("get_model_config", model)
    return config.get("config", config)


def test_health(stock):
    assert stock.call("is_server_live")
    assert stock.call("is_server_ready")
    assert stock.call("is_model_ready", "scale")
    assert stock.call("is_model_ready", "scale", "2")
    assert not stock.call("is_model_ready", "scale", "3")
    assert not stock.call("is_model_ready", "nope")
    assert not stock.call("is_model_ready", "corrupt")


def test_server_metadata(stock):
    metadata = stock.document("get_server_metadata")
    assert (metadata["name"], metadata["version"]) == ("tensorpier", tensorpier.__version__)
    assert {"binary_tensor_data", "statistics"} <= set(metadata["extensions"])
    assert "sequence" in metadata["extensions"]


def test_model_metadata(stock):
    assert stock.document("get_model_metadata", "scale")["versions"] == ["1", "2", "10"]
    metadata = stock.document("get_model_metadata", "colours")
    described = [(t["name"], t["datatype"], integers(t["shape"])) for t in metadata["inputs"] + metadata["outputs"]]
    assert described == [("rgb", "FP32", [-1, 3]), ("name", "BYTES", [-1]), ("confidence", "FP32", [-1])]


def test_config_keeps_the_batch_dimension_without_max_batch_size(stock):
    config = config_of(stock, "colours")
    assert (config["name"], config["backend"], config.get("max_batch_size", 0)) == ("colours", "onnxruntime", 0)
    assert integers(config["input"][0]["dims"]) == [-1, 3]
    assert [output["data_type"] for output in config["output"]] == ["TYPE_STRING", "TYPE_FP32"]


@pytest.mark.parametrize(("model", "rows", "merges"), [("declared", 8, True), ("limited", 4, False)])
def test_config_drops_the_batch_dimension_with_max_batch_size(stock, model, rows, merges):
    config = config_of(stock, model)
    assert (config["max_batch_size"], "dynamic_batching" in config) == (rows, merges)
    assert integers(config["input"][0]["dims"]) == [2]


def test_statistics_count_rows_runs_and_failures(stock):
    def counts():
        (stats,) = stock.document("get_inference_statistics", "scale", "2")["model_stats"]
        requests = stats["inference_stats"]
        totals = [stats.get("inference_count", 0), stats.get("execution_count", 0)]
        return integers(totals + [requests[kind].get("count", 0) for kind in ("success", "queue", "fail")])

    before = counts()
    stock.infer("scale", {"x": floats(5, 2)}, model_version="2")
    with stock.refused(400):
        stock.infer("scale", {"x": floats(5)}, model_version="2")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [5, 1, 1, 1, 1]


def test_statistics_of_all_models(stock):
    listed = [(stats["name"], stats["version"]) for stats in stock.document("get_inference_statistics")["model_stats"]]
    assert {("scale", "1"), ("scale", "10"), ("pair", "1")} <= set(listed)


def test_statistics_over_http_are_whole_and_numeric(server):
    server.client("http").infer("rows", {"x": floats(3, 4)})
    stats = server.statistics("rows")
    kinds = "success fail queue compute_input compute_infer compute_output cache_hit cache_miss"
    assert " ".join(stats["inference_stats"]) == kinds
    assert all(type(number) is int for pair in stats["inference_stats"].values() for number in pair.values())
    assert stats["last_inference"] > 1_700_000_000_000
    assert next(batch for batch in stats["batch_stats"] if batch["batch_size"] == 3)["compute_infer"]["ns"] > 0


def test_cuda_regions_are_empty_and_can_be_cleared(stock):
    stock.call("unregister_cuda_shared_memory")
    assert not stock.document("get_cuda_shared_memory_status")
