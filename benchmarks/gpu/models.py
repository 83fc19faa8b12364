"""Real architectures with random weights under 64 clients, beside Triton where it is installed."""

import json
import tempfile
import urllib.request
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import onnxruntime

import tensorpier
from benchmarks import exports, perf_analyzer, repositories, servers
from benchmarks.exports import Export
from benchmarks.load import Load, Result
from benchmarks.measuring import print_header, print_row

_CLIENTS = 64
_TOLERANCE = 0.01  # of TF32 and FP16, which reach about 0.001
_FP16 = repositories.parameters(precision="fp16")
_PADDED = repositories.BATCHING + repositories.parameters(pad_inputs="x=0, mask=0", trim_outputs="")
_BEYOND_THE_VOCABULARY = 50_000
# Warm-up lasts until this many spells in a row bring no gain, as the server plans shapes and captures graphs meanwhile.
_STEADY_SPELLS, _MOST_SPELLS, _GAIN = 3, 15, 1.05
_LATENCIES_MEASURED = 9


class _Case(NamedTuple):
    label: str
    export: Export
    config: str = ""
    per_second: int | None = None  # the target for 64 clients
    milliseconds: float | None = None  # the target for one
    grpc_per_second: int | None = None  # the target for 64 clients of gRPC, on 16 cores


class _Callers(NamedTuple):
    count: int
    protocol: str = "http"

    def __str__(self):
        return f"{self.count}, {self.protocol}"


_CASES = {
    "resnet": _Case("ResNet-50, FP32 .pt2", Export("resnet"), "", 4000, 2.5, 3200),
    "resnet_onnx": _Case("ResNet-50, FP32 ONNX", Export("resnet", ".onnx"), "", 4000, 2.5),
    "resnet_fp16": _Case("ResNet-50, FP32 .pt2, precision fp16", Export("resnet"), _FP16, 7000),
    "resnet_onnx_fp16": _Case("ResNet-50, FP32 ONNX, precision fp16", Export("resnet", ".onnx"), _FP16, 7000),
    "resnet_half": _Case("ResNet-50, FP16 .pt2", Export("resnet", half=True)),
    "bert": _Case("BERT-base, FP32 .pt2", Export("bert"), _PADDED),
    "bert_fp16": _Case("BERT-base, FP32 .pt2, precision fp16", Export("bert"), _PADDED + _FP16, 6000),
    "bert_half": _Case("BERT-base, FP16 .pt2", Export("bert", half=True), _PADDED, 6000),
    "minilm_half": _Case("MiniLM, FP16 .pt2", Export("minilm", half=True), _PADDED),
    "minilm_onnx": _Case("MiniLM, FP32 ONNX", Export("minilm", ".onnx"), _PADDED),
}


def run(report, device, seconds):
    cases = {}
    for name, case in _CASES.items():
        if missing := _missing_for(case.export, report.on_gpu):
            report.skip(case.label, missing)
        else:
            cases[name] = case if report.on_gpu else case._replace(export=case.export._replace(weights="tiny"))
    if not cases:
        return
    exports.prepare(case.export for case in cases.values())
    if not servers.PERF_ANALYZER.exists():
        report.skip("gRPC, and perf_analyzer in favour of benchmarks/load.py", servers.TRITON_VENV)
    with Load() as load:
        triton = _triton_results(report, load, cases, device, seconds)
        with repositories.tensorpier(
            {name: (case.export, case.config) for name, case in cases.items()}, device
        ) as ours:
            title = f"On {device}. Sentences have 8 to 256 tokens, and may be padded."
            print_header(title, "Model", "Clients", "tensorpier", "Target", "Rows a batch", "Triton, the file as it is")
            for name, case in cases.items():
                for clients in _callers_of(case):
                    with report.attempt(f"{case.label}, clients: {clients}"):
                        result, rows = _measure(load, ours, name, case.export, clients, seconds)
                        shown = [_shown(each, clients) for each in (result, triton.get((case.export, clients)))]
                        verdict = _verdict(report, case, clients, result)
                        print_row(case.label, str(clients), shown[0], verdict, f"{rows:.1f}", shown[1])
            print_header("A token id beyond the vocabulary", "Model", "Status", "Restarts", "Target")
            for name, case in cases.items():
                if case.export.is_text:
                    with report.attempt(f"a bad token id for {case.label}"):
                        _send_bad_token_id(report, ours, name, case)


def _missing_for(export, on_gpu):
    is_onnx = export.suffix == ".onnx"
    missing = [name for name in ["transformers", *["onnxscript"] * is_onnx] if not find_spec(name)]
    if is_onnx and on_gpu and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        missing.append("onnxruntime-gpu")
    return " and ".join(missing)


def _callers_of(case):
    yield _Callers(_CLIENTS)
    if case.grpc_per_second and servers.PERF_ANALYZER.exists():
        yield _Callers(_CLIENTS, "grpc")
    if case.milliseconds:
        yield _Callers(1)


def _triton_results(report, load, cases, device, seconds):
    """By export and number of clients. Triton runs each .pt2 file as it is."""
    results, programs = {}, {}
    if not (servers.TRITON_PACKAGES / "pytriton").exists():
        report.skip("Triton", servers.TRITON_VENV)
        return results
    for name, case in cases.items():
        if case.export.suffix == ".pt2":
            programs.setdefault(case.export, name)
    with report.attempt("Triton"), repositories.triton({name: each for each, name in programs.items()}, device) as peer:
        for export, name in programs.items():
            for clients in _callers_of(cases[name]):
                with report.attempt(f"{cases[name].label} on Triton, clients: {clients}"):
                    results[export, clients], _ = _measure(load, peer, name, export, clients, seconds)
    return results


def _measure(load, server, model, export, clients, seconds):
    """Returns the result and the mean rows of a batch. The warm-up checks responses, which perf_analyzer does not."""

    def send(seconds):
        return load.run(server.addresses["http"], model, samples, clients.count, seconds, _TOLERANCE)

    def counts():
        (statistics,) = _get(server, f"/v2/models/{model}/stats")["model_stats"]
        return np.array([statistics["inference_count"], statistics["execution_count"]])

    samples, rates = export.samples(), [0.0] * _STEADY_SPELLS
    for _ in range(_MOST_SPELLS):
        warm = send(seconds / 3)
        rates.append(warm.per_second)
        if max(rates[-_STEADY_SPELLS:]) <= _GAIN * max(rates[:-_STEADY_SPELLS]):
            break
    # perf_analyzer gives up if one of its three windows holds no response.
    seconds = max(seconds, _LATENCIES_MEASURED * warm.median_milliseconds / 1e3)
    before = counts()
    result = _analyze(server, model, export, clients, seconds) if servers.PERF_ANALYZER.exists() else send(seconds)
    rows, batches = counts() - before
    return result, rows / batches


def _analyze(server, model, export, clients, seconds):
    # perf_analyzer adds the batch axis itself where the config declares one.
    first_axis = int(_get(server, f"/v2/models/{model}/config").get("max_batch_size", 0) > 0)
    samples = export.samples()
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        if export.is_text:
            steps = [
                {name: {"content": each.ravel().tolist(), "shape": each.shape[first_axis:]} for name, each in x.items()}
                for x, _ in samples
            ]
            json.dump({"data": steps}, file)
            file.flush()
            options = "--input-data", file.name
        else:
            options = "--shape", f"x:{','.join(map(str, samples[0].inputs['x'].shape[first_axis:]))}"
        row = perf_analyzer.measure(
            server, model, clients.count, seconds, clients.protocol, *options, own_connections=True
        )
    return Result(float(row["Inferences/Second"]), int(row["p50 latency"]) / 1e3)


def _shown(result, clients):
    if result is None:
        return ""
    return f"{result.median_milliseconds:.2f} ms" if clients.count == 1 else f"{result.per_second:.0f}/s"


def _verdict(report, case, clients, result):
    if clients.count == 1:
        return report.verdict(f"{case.milliseconds} ms", result.median_milliseconds <= case.milliseconds)
    target = case.grpc_per_second if clients.protocol == "grpc" else case.per_second
    return report.verdict(f"{target}/s", result.per_second >= target) if target else ""


def _send_bad_token_id(report, server, model, case):
    good = case.export.samples()[0].inputs
    bad = good | {"x": np.where(np.arange(good["x"].size) == 3, _BEYOND_THE_VOCABULARY, good["x"])}
    with tensorpier.Client(f"http://{server.addresses['http']}", retries=0) as pier:
        before = pier.status()["worker_restarts"]
        try:
            pier.infer(model, bad)
            status = tensorpier.OdlaStatus.SUCCESS
        except tensorpier.OdlaError as error:
            status = error.status
        pier.infer(model, good)  # a poisoned device may show only now
        restarts = pier.status()["worker_restarts"] - before
    met = status is tensorpier.OdlaStatus.INVALID_PARAM and not restarts
    print_row(case.label, status.name, str(restarts), report.verdict("refused with no restart", met, of_speed=False))


def _get(server, path):
    with urllib.request.urlopen(f"http://{server.addresses['http']}{path}", timeout=60) as response:
        return json.load(response)
