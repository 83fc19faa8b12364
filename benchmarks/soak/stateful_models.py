"""The soak's Python models, its models with sequences, and its decoder."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import transformers

from tests.support import onnx_models, python_models, text_models
from tests.support.onnx_models import FLOAT, node, value

DECODER = "writer"
# A few completions fill it, so that they take pages from each other.
KV_CACHE_BYTES = 128 * 1024
COMPLETION_TOKENS = 24
_CHATS = 24
# Between the two likeliest tokens' logits. With less, the rounding of a batch could choose the other.
_LEAST_MARGIN = 1e-3
_ON_CPU = "instance_group {count: 2 kind: KIND_CPU}\n"
_CONTROLS = """control_input [
    {name: "start" control {kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1]}},
    {name: "end" control {kind: CONTROL_SEQUENCE_END int32_false_true: [0, 1]}},
    {name: "id" control {kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32}}]"""
_STATE = 'state {input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 8}'

_CALLS_TRIPLE = """
def execute(self, requests):
    answers = [call("triple", x_of(request)).exec() for request in requests]
    return [each if each.has_error() else reply(y_of(each) + 1) for each in answers]
"""
_COUNTS = """
def execute(self, requests):
    for request in requests:
        arguments = request.get_response_sender(), x_of(request), json.loads(request.parameters())["count"]
        threading.Thread(target=self.respond, args=arguments, daemon=True).start()

def respond(self, sender, x, count):
    for number in range(count):
        if sender.is_cancelled():
            break
        sender.send(reply(x + number))
        time.sleep(0.01)
    sender.send(flags=FINAL)
"""
_SUMS = """
def initialize(self, arguments):
    self.sums = {}

def execute(self, requests):
    return [self.add(request) for request in requests]

def add(self, request):
    start, end, key = (
        pb_utils.get_input_tensor_by_name(request, name).as_numpy().item() for name in ("start", "end", "id")
    )
    total = x_of(request) + (0 if start else self.sums.pop(key))
    if not end:
        self.sums[key] = total
    return reply(total)
"""


class Chat(NamedTuple):
    """Messages, and transformers' greedy answer to them."""

    messages: list[dict[str, str]]
    answer: str


def write(folder):
    python_models.write(folder, "doubles", python_models.DOUBLES, python_models.BATCHED + _ON_CPU)
    python_models.write(folder, "calls", _CALLS_TRIPLE, python_models.TENSORS + "max_batch_size: 8")
    python_models.write(folder, "counts", _COUNTS, python_models.DECOUPLED)
    write_sums(folder, idle_seconds=20, slots=32)
    chats(text_models.decoder(folder / DECODER))


def start_instances(pier):
    """A server's start loads only the models that fit, and these would later be taken for a leak of processes."""
    row = {"x": np.ones((1, 8), np.float32)}
    for model in ("doubles", "calls"):
        pier.infer(model, row, outputs=["y"])
    pier.sequence("python_sums").infer(row, outputs=["y"], end=True)
    list(pier.stream("counts", {"x": row["x"][0]}, parameters={"count": 1}))


def write_sums(folder, idle_seconds, slots):
    """Two models that add up a sequence's inputs. The server holds the state of one, and the other its own."""

    def config(fields):
        idle = f"max_sequence_idle_microseconds: {idle_seconds * 10**6}"
        return f"max_batch_size: 8 sequence_batching {{{idle} {fields}}}\n"

    stateful = config(f"oldest {{max_candidate_sequences: {slots}}} {_CONTROLS}")
    python_models.write(folder, "python_sums", _SUMS, python_models.TENSORS + stateful + _ON_CPU)
    onnx_models.save(_sums(), folder / "sums/1/model.onnx")
    (folder / "sums/config.pbtxt").write_text(config(_STATE))


def _sums():
    nodes = [node("Add", ["x", "before"], ["after"]), node("Identity", ["after"], ["y"])]
    x, before, y, after = (value(name, FLOAT, ["batch", 8]) for name in ("x", "before", "y", "after"))
    return onnx_models.model(nodes, [x, before], [y, after])


@cache
def chats(folder):
    """Many begin alike, so that a tenant's earlier pages are used again."""
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), text_models.tokenizer()
    random, found = np.random.default_rng(0), []
    while len(found) < _CHATS:
        content = " ".join(random.choice(text_models.SENTENCES[:3], random.integers(1, 5)))
        messages = [{"role": "user", "content": f"{content} {len(found)} {random.integers(100)}"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        made = model.generate(**prompt, max_new_tokens=COMPLETION_TOKENS, **options)
        if torch.cat(made.logits).topk(2).values.diff().abs().min() > _LEAST_MARGIN:
            answer = made.sequences[0, prompt["input_ids"].shape[1] :]
            found.append(Chat(messages, tokenizer.decode(answer, skip_special_tokens=True)))
    return found
