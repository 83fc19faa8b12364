"""Each feature is a generator, which starts its servers and yields a small and a large case."""

import contextlib
import itertools
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
import tritonclient.grpc
import tritonclient.http
from huggingface_hub import snapshot_download

from benchmarks import exports, generation, identity_models, minilm, minilm_peers, prose, repositories, servers
from benchmarks.exports import Export
from benchmarks.features.callers import (
    ASYNC,
    COMMAND,
    GRPC,
    HTTP,
    INTERFACES,
    MAP,
    MAP_HTTP,
    OPENAI,
    SDK,
    SDK_HTTP,
    STOCK,
    Callers,
)
from benchmarks.python_models import replies


class Case(NamedTuple):
    """One input of a feature: our calls and the peer's, by interface."""

    name: str
    peer_name: str
    ours: dict
    peers: dict


def _random(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32) / 4


def _for_all(call):
    return dict.fromkeys(INTERFACES, call)


def _beside_triton(name, ours, plain, batching, model, inputs, output, count):
    """Triton answers a lone call sooner without `dynamic_batching`, and many with it."""
    with Callers(ours) as own, Callers(plain) as alone, Callers(batching) as crowded:
        peers = {interface: alone.stock(interface, model, inputs, output) for interface in STOCK}
        peers |= dict.fromkeys([SDK, ASYNC, COMMAND], peers[GRPC]) | {SDK_HTTP: peers[HTTP]}
        peers |= dict.fromkeys([MAP, MAP_HTTP], crowded.stock_many(model, inputs, output, count))
        yield Case(name, "Triton", own.of_model(model, inputs, output, count), peers)


def onnx_model():
    with servers.tensorpier(minilm.FLAG) as ours, minilm_peers.triton() as plain, minilm_peers.triton(True) as batching:
        for rows, tokens, count in ((1, 11, 128), (6, 90, 8)):
            call = "minilm", minilm.inputs(rows, tokens), "last_hidden_state", count
            yield from _beside_triton(f"MiniLM, {rows} x {tokens}", ours, plain, batching, *call)


def torch_model():
    export = Export("minilm", weights="pretrained", tokens=32)
    exports.prepare([export])
    with (
        repositories.tensorpier({"minilm": (export, "")}, "torch-cpu") as ours,
        repositories.triton({"minilm": export}, "torch-cpu") as triton,
    ):
        for rows, tokens, count in ((1, 11, 64), (6, 90, 8)):
            ids, mask, _ = minilm.inputs(rows, tokens).values()
            call = "minilm", {"x": ids, "mask": mask}, "y", count
            yield from _beside_triton(f"MiniLM, {rows} x {tokens}", ours, triton, triton, *call)


def python_model():
    with tempfile.TemporaryDirectory() as name:
        identity_models.write(folder := Path(name))
        with (
            servers.tensorpier("--models", folder / "batching") as ours,
            servers.triton(folder / "triton") as plain,
            servers.triton(folder / "batching") as batching,
        ):
            for size, values, count in (("400 B", 100, 1000), ("1 MB", 250_000, 64)):
                call = "identity", {"x": _random(1, values)}, "y", count
                yield from _beside_triton(f"identity, {size}", ours, plain, batching, *call)


def _embedding_case(own, peer, count):
    texts = prose.take(prose.sentences(seed=count), count)

    def by_openai(client):
        return [each.embedding for each in client.embeddings.create(model="embed", input=texts).data]

    calls = own.of_model("embed", {"text_input": np.array(texts, object)}, "embedding", max(64 // count, 4))
    calls |= own.with_sdk(lambda pier: pier.embed("embed", texts))
    calls[OPENAI] = partial(by_openai, own.openai())
    calls[COMMAND] = own.command_on_files("infer", "embed", inputs={"text_input": texts}, output="embedding")
    return Case(f"MiniLM, {count} sentences", "FastAPI", calls, _for_all(partial(by_openai, peer.openai())))


def embeddings():
    with servers.tensorpier(f"--model=embed=hf://{prose.EMBEDDER_REPO}") as ours, servers.fastapi_embedder() as fastapi:
        for count in (2, 70):
            with Callers(ours) as own, Callers(fastapi) as peer:
                yield _embedding_case(own, peer, count)


def _generation_case(own, peer, words, tokens):
    # The prefix cache has no page of a chat that begins with a new number.
    chats, options = prose.chats(words), {"max_tokens": tokens, "temperature": 0}

    def by_openai(client):
        return client.chat.completions.create(model="chat", messages=next(chats), **options).choices[0].message.content

    def by_stock(client):
        return client(parameters=options)[0]

    async def by_async_sdk(pier):
        return "".join([piece async for piece in pier.generate("chat", next(chats), **options)])

    def by_command():
        system, user = (message["content"] for message in next(chats))
        return own.command("chat", "chat", user, f"--system={system}", f"--max-tokens={tokens}", "--temperature=0")()

    calls = own.with_sdk(lambda pier: "".join(pier.generate("chat", next(chats), **options)), by_async_sdk)
    for interface in STOCK:
        calls[interface] = partial(by_stock, own.stock(interface, "chat", _NewChat(chats), "text_output"))
    calls |= {OPENAI: partial(by_openai, own.openai()), COMMAND: by_command}
    name = f"SmolLM2, {words} words + {tokens} tokens"
    return Case(name, "llama.cpp", calls, _for_all(partial(by_openai, peer.openai())))


class _NewChat(NamedTuple):
    """Inputs that hold another chat each time that they are read."""

    chats: object

    def items(self):
        return [("messages", np.array([json.dumps(next(self.chats))], object))]


def text_generation():
    folder = snapshot_download(prose.CHAT_REPO, allow_patterns=["*.json", "model.safetensors"])
    with servers.tensorpier(f"--model=chat={folder}") as ours, generation.llama_cpp(folder, "fp32") as llama:
        for words, tokens in ((5, 10), (150, 14)):
            with Callers(ours) as own, Callers(llama) as peer:
                yield _generation_case(own, peer, words, tokens)


def _in_torch(function, *arrays, **options):
    return _for_all(lambda: function(*map(torch.from_numpy, arrays), **options).numpy())


def ops():
    with servers.tensorpier() as ours:
        for shape, count in (((1, 700), 1000), ((48, 30_000), 16)):
            x = _random(*shape)
            with Callers(ours) as own:
                calls = own.of_op("topk", {"x": x}, {"k": 7}, "values", count)
                yield Case(f"`topk`, {shape[0]} x {shape[1]:,}", "torch", calls, _in_torch(lambda x: x.topk(7)[0], x))
        for batch, channels, side, count in ((1, 24, 20, 500), (6, 160, 44, 8)):
            x, w = _random(batch, channels, side, side), _random(channels, channels, 3, 3)
            with Callers(ours) as own:
                calls = own.of_op("conv2d", {"x": x, "w": w}, {"padding": 1}, "y", count)
                name = f"`conv2d`, {batch} x {channels} x {side} x {side}"
                yield Case(name, "torch", calls, _in_torch(torch.conv2d, x, w, padding=1))


def _layers(graph, weights):
    x = graph.argument("x", np.float32, [None, weights[0].shape[1]])
    for weight in weights:
        [x] = graph.run_op("relu", graph.run_op("fully_connected", [x, weight]))
    return {"y": x}


def _layers_in(xp, x, weights):
    for weight in weights:
        x = xp.maximum(x @ weight.T, 0)
    return x


_LAYERS = ((1, 96, 500), (200, 900, 8))  # rows, width, and the items of a map


def _weights(width):
    return list(_random(4, width, width) * 4 / np.float32(width**0.5))


def computations():
    with servers.tensorpier() as ours:
        for rows, width, count in _LAYERS:
            x, weights = _random(rows, width), _weights(width)
            with Callers(ours) as own, own.sdk().computation(partial(_layers, weights=weights)) as computation:
                calls = own.of_model(computation.id, {"x": x}, "y", count)
                yield Case(f"4 layers, {rows} x {width}", "numpy", calls, _for_all(partial(_layers_in, np, x, weights)))


def remote_arrays():
    def fetched(xp, x, weights):
        return _layers_in(xp, x, weights).numpy()

    with servers.tensorpier() as ours, Callers(ours) as own:
        for rows, width, _ in _LAYERS:
            x, weights = _random(rows, width), _weights(width)
            spaces = {SDK: own.sdk().xp, SDK_HTTP: own.sdk("http").xp}
            calls = {
                name: partial(fetched, xp, xp.asarray(x), list(map(xp.asarray, weights))) for name, xp in spaces.items()
            }
            yield Case(f"4 layers, {rows} x {width}", "numpy", calls, _for_all(partial(_layers_in, np, x, weights)))


def _sequence_case(own, peer, steps):
    inputs, numbers = {"x": np.int32([[3]])}, itertools.count(1)

    def by_stock(client):
        number = next(numbers)
        for step in range(steps):
            told = client(sequence_id=number, sequence_start=not step, sequence_end=step == steps - 1)
        return told[0, :3]

    def by_sdk(pier):
        with pier.sequence("sequence") as sequence:
            return [sequence.infer(inputs, end=step == steps - 1) for step in range(steps)][-1]["told"][0, :3]

    async def by_async_sdk(pier):
        async with pier.sequence("sequence") as sequence:
            return [await sequence.infer(inputs, end=step == steps - 1) for step in range(steps)][-1]["told"][0, :3]

    calls, peers = (
        {interface: partial(by_stock, each.stock(interface, "sequence", inputs, "told")) for interface in STOCK}
        for each in (own, peer)
    )
    peers |= {SDK: peers[GRPC], ASYNC: peers[GRPC], SDK_HTTP: peers[HTTP]}
    return Case(f"{steps} steps", "Triton", calls | own.with_sdk(by_sdk, by_async_sdk), peers)


def sequences():
    with servers.tensorpier("--models", replies.REPOSITORY) as ours, servers.triton(replies.REPOSITORY) as triton:
        for steps in (3, 150):
            with Callers(ours) as own, Callers(triton) as peer:
                yield _sequence_case(own, peer, steps)


@contextlib.contextmanager
def _onnx_files():
    with tempfile.TemporaryDirectory() as name:
        (small := Path(name, "identity.onnx")).write_bytes(identity_models.as_onnx())
        (large := Path(name, "minilm.onnx")).symlink_to(minilm.download())
        yield {"identity, 100 B": small, "MiniLM, 90 MB": large}


def _opening(file):
    return _for_all(partial(onnxruntime.InferenceSession, file, providers=["CPUExecutionProvider"]))


def uploads():
    with _onnx_files() as files, servers.tensorpier() as ours, Callers(ours) as own:
        for name, file in files.items():
            calls = own.with_sdk(lambda pier, file=file: pier.upload(file, progress=False))
            yield Case(name, "ONNX Runtime", calls | {COMMAND: own.command("upload", file)}, _opening(file))


def cold_loads():
    def by_sdk(model, pier):
        pier.unload(model)
        pier.load(model)

    async def by_async_sdk(model, pier):
        await pier.unload(model)
        await pier.load(model)

    def by_stock(model, client):
        client.unload_model(model)
        client.load_model(model)

    with (
        _onnx_files() as files,
        servers.tensorpier(*(f"--model={file.stem}={file}" for file in files.values())) as ours,
    ):
        for name, file in files.items():
            with Callers(ours) as own:
                calls = own.with_sdk(partial(by_sdk, file.stem), partial(by_async_sdk, file.stem))
                for interface, library in ((HTTP, tritonclient.http), (GRPC, tritonclient.grpc)):
                    client = own.enter_context(library.InferenceServerClient(ours.addresses[STOCK[interface][0]]))
                    calls[interface] = partial(by_stock, file.stem, client)
                yield Case(name, "ONNX Runtime", calls, _opening(file))


FEATURES = {
    "ONNX model": onnx_model,
    "PyTorch model": torch_model,
    "Python model": python_model,
    "Embeddings": embeddings,
    "Generation": text_generation,
    "Op": ops,
    "Computation": computations,
    "Remote arrays": remote_arrays,
    "Sequence": sequences,
    "Upload": uploads,
    "Cold load": cold_loads,
}
