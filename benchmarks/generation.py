"""SmolLM2 on /v1/chat/completions, beside `transformers serve`, llama.cpp's server, and `generate` in-process."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks import openai_calls, prose, servers, shared_server
from benchmarks.measuring import in_turns, print_header, print_row, ratio
from benchmarks.openai_calls import Endpoint, Turn

_OURS, _SERVE, _LLAMA_CPP, _GENERATE = _NAMES = "tensorpier", "`transformers serve`", "llama.cpp", "`generate`"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
_SLOTS, _SLOT_TOKENS, _BLOCK_TOKENS = 16, 512, 32
_SECONDS_UNTIL_IDLE = 0.2  # threads spin on for a while, and would slow the next contender
_PLAIN_QUESTION = [{"role": "user", "content": "What is the capital of France?"}]  # its answer has no near tie


class _Case(NamedTuple):
    streams: int
    words: int
    tokens: int  # of each stream, in a turn of one second


_CASES = [_Case(1, 8, 32), _Case(16, 8, 32), _Case(4, 250, 16)]


class _Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` has its prompt, and each token."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def _generate(model, tokenizer, chats, tokens):
    [messages], clock, began = chats, _Clock(), time.perf_counter()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    with torch.inference_mode():
        new = model.generate(**prompt, max_new_tokens=tokens, do_sample=False, streamer=clock)[0, length:]
    text = tokenizer.decode(new, skip_special_tokens=True)
    return Turn([text], length, len(new), time.perf_counter() - began, clock.times[1] - began)


def _ours(folder, precision):
    table = f'[model.chat]\nsource = "{folder}"\n' + ("" if precision == "fp32" else f'precision = "{precision}"\n')
    return shared_server.start({"caller": 1}, more_tables=[table])


def _transformers_serve(folder, precision):
    blocks = f"--cb-block-size={_BLOCK_TOKENS}", f"--cb-num-blocks={_SLOTS * _SLOT_TOKENS // _BLOCK_TOKENS}"
    options = "--device=cpu", f"--dtype={_DTYPES[precision]}", "--cb-max-batch-tokens=256"
    return servers.transformers_serve(folder, "--continuous-batching", *blocks, *options)


@contextlib.contextmanager
def llama_cpp(folder, precision):
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        convert = [sys.executable, "-m", "benchmarks.llama_gguf", folder, file.name, precision]
        subprocess.run(convert, env=servers.with_text_peers(), check=True)
        sizes = {"--parallel": _SLOTS, "--ctx-size": _SLOTS * _SLOT_TOKENS, "--threads": len(os.sched_getaffinity(0))}
        options = [str(part) for option in sizes.items() for part in option]
        with servers.llama_cpp("--model", file.name, *options, "--cache-ram", "0", "--no-cache-prompt") as server:
            yield server


def _turn(contender, chats, case, seconds):
    time.sleep(_SECONDS_UNTIL_IDLE)
    return contender(prose.take(chats, case.streams), round(case.tokens * seconds))


def _agreement(own, peers):
    """How many of a peer's texts equal ours."""
    ours, theirs = ([text for turn in turns for text in turn.texts] for turns in (own, peers))
    return f"{sum(one == other for one, other in zip(ours, theirs, strict=True))} of {len(ours)}"


def _compare(contenders, case, rounds, seconds):
    # Each has its own copy of one series of chats, so all get the same, and none gets a chat twice.
    turns = {
        name: partial(_turn, contender, prose.chats(case.words, seed=case.streams), case)
        for name, contender in contenders.items()
        if name != _GENERATE or case.streams == 1
    }
    results = dict(zip(turns, in_turns([partial(turn, seconds) for turn in turns.values()], rounds), strict=True))
    rates = {name: [turn.tokens_per_second for turn in own] for name, own in results.items()}
    for name, own in results.items():
        prompt_tokens = statistics.mean(turn.prompt_tokens for turn in own)
        output_tokens = statistics.mean(turn.output_tokens for turn in own) / case.streams
        cells = [f"{case.streams} x ({prompt_tokens:.0f} + {output_tokens:.0f})", name]
        cells.append(f"{1e3 * statistics.median(turn.first_token_seconds for turn in own):.0f} ms")
        cells.append(f"{statistics.median(rates[name]):.1f}")
        if name == _OURS:
            print_row(*cells, "", "")
        else:
            print_row(*cells, ratio(rates[_OURS], rates[name]), _agreement(results[_OURS], own))


def run(rounds, seconds, precision="fp32"):
    transformers.utils.logging.disable_progress_bar()
    folder = Path(snapshot_download(prose.CHAT_REPO, allow_patterns=["*.json", "model.safetensors"]))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=_DTYPES[precision])
    with (
        _ours(folder, precision) as ours,
        _transformers_serve(folder, precision) as serve,
        llama_cpp(folder, precision) as llama,
    ):
        endpoints = Endpoint(ours, "chat", shared_server.key_of("caller")), Endpoint(serve, str(folder))
        served = [partial(openai_calls.chat_at_once, each) for each in (*endpoints, Endpoint(llama, "chat"))]
        in_process = partial(_generate, model, transformers.AutoTokenizer.from_pretrained(folder))
        contenders = dict(zip(_NAMES, [*served, in_process], strict=True))
        answers = {name: contender([_PLAIN_QUESTION], 7).texts[0] for name, contender in contenders.items()}
        if len(set(answers.values())) > 1:
            raise RuntimeError(f"the contenders do not run the same model: {answers}")
        columns = ["Streams x (prompt + output)", "Server", "First token", "Output tokens a second", "Ours over it"]
        print_header(f"SmolLM2-135M-Instruct in {precision.upper()}", *columns, "Texts equal to ours")
        for case in _CASES:
            _compare(contenders, case, rounds, seconds)


run_bf16 = partial(run, precision="bf16")
