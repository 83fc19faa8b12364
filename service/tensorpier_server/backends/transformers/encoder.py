"""Loads an embedder, a reranker or a text classifier."""

from functools import partial
from typing import Any

import torch
import transformers

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.text import SCORES, Task
from tensorpier_server.backends.transformers.checkpoint import Checkpoint, tokenizer_json, weight_bytes
from tensorpier_server.backends.transformers.encoding.fastest import fastest_batching, probe_texts
from tensorpier_server.backends.transformers.encoding.network import Network
from tensorpier_server.backends.transformers.encoding.runner import EncoderRunner
from tensorpier_server.backends.transformers.encoding.sentence_modules import SentenceModules, Step, normalize
from tensorpier_server.backends.transformers.loaded import Loaded
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.text import Encoding, TextDescription

_ONLY_THE_ENCODER = ("t5", "mt5", "umt5")
# For a model whose files state no limit, which a tokenizer does by a huge number.
_USUAL_MAX_TOKENS, _NO_LIMIT = 512, 10**9


def load(checkpoint: Checkpoint, task: Task) -> Loaded:
    modules, tokenizer, config = SentenceModules(checkpoint), checkpoint.tokenizer(), checkpoint.config
    if task is Task.EMBEDDING:
        (pooling, pools_prompt), steps = modules.pooling(), modules.after_pooling()
        model = _embedder(checkpoint)
    else:
        pooling, pools_prompt, steps = [], True, [_activation(checkpoint, modules, task)]
        model = checkpoint.model(transformers.AutoModelForSequenceClassification)
    model.config.use_cache = False
    size = weight_bytes(model) + sum(weight_bytes(step) for step in steps if isinstance(step, torch.nn.Module))
    network = Network(model, tokenizer, pooling)
    limits = [modules.max_tokens or tokenizer.model_max_length, network.most_tokens or _NO_LIMIT]
    max_tokens = int(min(limits)) if min(limits) < _NO_LIMIT else _USUAL_MAX_TOKENS
    probe = probe_texts(tokenizer.encode, network, max_tokens)
    try:
        batching = fastest_batching(network, checkpoint, probe)
        runner = EncoderRunner(network, batching, steps, max_tokens, checkpoint.device)
        with torch.inference_mode():
            width = runner.values(next(probe.parts(lambda *_: False))).shape[1]
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as failure:
        reason = str(failure).partition("\n")[0]
        raise device_fault(failure) or Cause.BAD_REQUEST.error(f"it cannot be run for {task}: {reason}") from None
    normalizes = steps[-1:] == [normalize]
    encoding = Encoding(width, normalizes, modules.lower_case, modules.prompts, modules.default_prompt, pools_prompt)
    truncates_left = tokenizer.truncation_side == "left"
    serialized, splits = tokenizer_json(tokenizer), tokenizer.split_special_tokens
    text = TextDescription(task, serialized, network.vocabulary, max_tokens, truncates_left, encoding, None, splits)
    labels = {SCORES: [str(config.id2label[at]) for at in range(width)]} if task is Task.TEXT_CLASSIFICATION else {}
    return Loaded(runner, text, size, {"batching": batching.name}, labels)


def _embedder(checkpoint: Checkpoint) -> Any:
    only_encoder = checkpoint.config.model_type in _ONLY_THE_ENCODER
    auto_class = transformers.AutoModelForTextEncoding if only_encoder else transformers.AutoModel
    model = checkpoint.model(auto_class, unused=["pooler"])
    if getattr(model, "pooler", None) is not None and type(model).__module__.startswith("transformers.models."):
        model.pooler = None
    return model


def _activation(checkpoint: Checkpoint, modules: SentenceModules, task: Task) -> Step:
    """A reranker's is that of sentence-transformers' `CrossEncoder`, and a classifier's that of the pipeline."""
    config = checkpoint.config
    modules.require_only_a_transformer()
    if task is Task.RERANK:
        if any(name.endswith("ForCausalLM") for name in config.architectures or []):
            raise Cause.NOT_OFFERED.error("it would rerank by a language model's next token, which is not served")
        if config.num_labels != 1:
            raise Cause.BAD_REQUEST.error(f"a reranker gives one score, but it has {config.num_labels} labels")
        return modules.reranker_activation()
    if config.problem_type == "regression":
        return torch.nn.Identity()
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return torch.sigmoid
    return partial(torch.softmax, dim=-1)
