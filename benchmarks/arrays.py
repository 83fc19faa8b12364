"""Remote arrays and remote modules, beside single calls and beside the same work in-process."""

import itertools
import random
import statistics
import time
from functools import partial

import numpy as np
import onnx.parser
import onnxruntime

import tensorpier
from benchmarks import prose, servers, slow_link
from benchmarks.measuring import in_turns, median_milliseconds, print_header, print_row, ratio
from examples import kmeans

ROUND_TRIP_SECONDS, OPS = 0.02, 50
_MOST_SECONDS = 0.3  # of one turn, so that the section ends within 90 s
_UNARY = {"Tanh": "tanh", "Sin": "sin", "Cos": "cos", "Neg": "negative"}
_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply"}

# Each has the shapes of its two arrays, its expression, and the same as one would write it in ONNX.
LARGE = {
    "`sum(tanh(a * b + a) * b, axis=1)`, 4,096 x 2,048": (
        [(4096, 2048)] * 2,
        lambda xp, a, b: xp.sum(xp.tanh(a * b + a) * b, axis=1),
        "p = Mul(a, b) s = Add(p, a) t = Tanh(s) u = Mul(t, b) y = ReduceSum<keepdims=0>(u, one)",
    ),
    "`max(tanh(a @ b) @ b, axis=1)`, 1,024 x 1,024": (
        [(1024, 1024)] * 2,
        lambda xp, a, b: xp.max(xp.tanh(a @ b) @ b, axis=1),
        "p = MatMul(a, b) t = Tanh(p) q = MatMul(t, b) y = ReduceMax<keepdims=0>(q, one)",
    ),
    "`mean(exp(a - max(a, axis=1, keepdims=True)) * b, axis=1)`, 4,096 x 2,048": (
        [(4096, 2048)] * 2,
        lambda xp, a, b: xp.mean(xp.exp(a - xp.max(a, axis=1, keepdims=True)) * b, axis=1),
        "m = ReduceMax(a, one) s = Sub(a, m) e = Exp(s) p = Mul(e, b) y = ReduceMean<keepdims=0>(p, one)",
    ),
}


def run(rounds, seconds):
    seconds = min(seconds, _MOST_SECONDS)
    with servers.tensorpier() as server, tensorpier.Client(f"grpc://{server.addresses['grpc']}") as pier:
        with (
            slow_link.delayed(int(server.addresses["grpc"].rpartition(":")[2]), ROUND_TRIP_SECONDS) as address,
            tensorpier.Client(f"grpc://{address}", shared_memory=False) as far,
        ):
            _many_ops(far, rounds, seconds)
        print_header(
            "Without delay; the arrays are resident and FP32", "Work", "Beside", "In-process, ms", "Remote, ms", "Speed"
        )
        for name, case in LARGE.items():
            _compare(name, "ONNX Runtime", *_large(pier.xp, *case), rounds, seconds)
        name = f"an iteration of k-means, {kmeans.POINTS:,} x {kmeans.WIDTH} into {kmeans.CLUSTERS}"
        _compare(name, "numpy", *_kmeans(pier.xp), rounds, seconds)
        _modules(pier, rounds, seconds)


def _random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 8


def _milliseconds(call):
    began = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - began)


def _many_ops(pier, rounds, seconds):
    x = _random(64, 16)
    resident, array = pier.put(x), pier.xp.asarray(x)

    def ops(seed):
        return random.Random(seed).choices([*_UNARY, *_BINARY], k=OPS)

    def one_by_one():
        values = [resident]  # all kept, so that no call waits for a tensor to be freed
        for count, op in enumerate(ops(0), 1):
            values += pier.run_op(f"onnx.{op}", [values[-1], resident][: 1 + (op in _BINARY)], keep=count < OPS)
        kept.append(values)
        return values[-1]

    def expression(xp, x, seed=0):
        y = x
        for op in ops(seed):
            y = getattr(xp, _BINARY[op])(y, x) if op in _BINARY else getattr(xp, _UNARY[op])(y)
        return y

    def recorded(seed=0):
        return expression(pier.xp, array, seed).numpy()

    kept, seeds = [], itertools.count(1)
    for call in (one_by_one, recorded):
        np.testing.assert_allclose(call(), expression(np, x), atol=1e-4)
    apart, first, repeated = in_turns(
        [
            partial(_milliseconds, one_by_one),
            lambda: _milliseconds(partial(recorded, next(seeds))),
            partial(median_milliseconds, recorded, seconds),
        ],
        rounds,
    )
    title = f"{OPS} ops on 4 KiB, with {1e3 * ROUND_TRIP_SECONDS:g} ms added to each round trip"
    print_header(title, "Way", "ms", "Times as fast")
    print_row(f"{OPS} calls of `run_op`", f"{statistics.median(apart):.0f}", "")
    for name, times in (("`pier.xp`, first call", first), ("`pier.xp`, repeated", repeated)):
        print_row(name, f"{statistics.median(times):.1f}", ratio(apart, times))


def _large(xp, shapes, expression, nodes):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[?, ?] a, float[?, ?] b) => (float[?] y) '
        f"<int64[1] one = {{1}}> {{ {nodes} }}"
    )
    options = onnxruntime.SessionOptions()
    # Threads that spin after a run would take the cores from the server's next turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    arrays = [_random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    residents = [xp.asarray(each) for each in arrays]
    return lambda: session.run(None, dict(zip("ab", arrays, strict=True)))[0], lambda: expression(
        xp, *residents
    ).numpy()


def _kmeans(xp):
    def first_iteration(points, centres):
        moved, _ = next(kmeans.kmeans(points, centres))
        return moved if isinstance(moved, np.ndarray) else moved.numpy()

    points = kmeans.make_points()
    both = points, points[: kmeans.CLUSTERS]
    return partial(first_iteration, *both), partial(first_iteration, *map(xp.asarray, both))


def _modules(pier, rounds, seconds):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(prose.EMBEDDER_REPO)
    tokenize = partial(
        transformers.AutoTokenizer.from_pretrained(prose.EMBEDDER_REPO), padding=True, return_tensors="pt"
    )
    began = time.perf_counter()
    with pier.remote(model, tokenize("An example"), free_axes=[1], progress=False) as remote, torch.inference_mode():
        made = time.perf_counter() - began
        for rows in (1, 16):
            batch = tokenize(prose.take(prose.sentences(), rows))
            calls = [lambda each=each, batch=batch: each(**batch).last_hidden_state for each in (model, remote)]
            _compare(f"MiniLM, {rows} x {batch.input_ids.shape[1]} tokens", "torch", *calls, rounds, seconds)
    print(f"\n`pier.remote` took {made:.1f} s to export, upload and check MiniLM.")


def _compare(name, peer, in_process, remote, rounds, seconds):
    np.testing.assert_allclose(remote(), in_process(), rtol=1e-3, atol=1e-3)
    here, there = in_turns([partial(median_milliseconds, call, seconds) for call in (in_process, remote)], rounds)
    print_row(name, peer, *(f"{statistics.median(times):.2f}" for times in (here, there)), ratio(here, there))
