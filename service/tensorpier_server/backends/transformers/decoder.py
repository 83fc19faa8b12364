"""Loads a decoder for generation: transformers' model code over a pool of paged keys and values."""

import logging
from typing import Any

import torch
import transformers

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.text import Task
from tensorpier_server.backends.torch.failures import first_line
from tensorpier_server.backends.transformers.checkpoint import Checkpoint, reading, tokenizer_json, weight_bytes
from tensorpier_server.backends.transformers.decoding import architecture, defaults, probe
from tensorpier_server.backends.transformers.decoding.fast_paths import FastPaths
from tensorpier_server.backends.transformers.decoding.grammar import Grammars
from tensorpier_server.backends.transformers.decoding.packed_model import PackedModel
from tensorpier_server.backends.transformers.decoding.probe import Probe
from tensorpier_server.backends.transformers.decoding.runner import DecoderRunner
from tensorpier_server.backends.transformers.loaded import Loaded
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.text import PAGE_TOKENS, Decoding, TextDescription

DEFAULT_POOL_BYTES = 2**30
MOST_CONTEXTS = 256
STEP_TOKENS, CPU_STEP_TOKENS = 2048, 256

log = logging.getLogger(__name__)


def load(checkpoint: Checkpoint, task: Task) -> Loaded:
    config, device, options = checkpoint.config, checkpoint.device, checkpoint.options
    architecture.check_config(config)
    tokenizer = checkpoint.tokenizer()
    serialized = tokenizer_json(tokenizer)
    model = checkpoint.model(transformers.AutoModelForCausalLM, attn_implementation=architecture.reference_of(config))
    with reading("its generation_config.json"):
        defaults.check(model.generation_config)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    packed, check = _pack(model, vocabulary, checkpoint.torch_device)
    context = architecture.context_of(config, packed.layers)
    pages = _count_pages(options.kv_cache_memory or DEFAULT_POOL_BYTES, packed.page_bytes, context)
    max_tokens = min(context, pages * PAGE_TOKENS)
    packed.allocate(pages + 1)
    fast = FastPaths(packed, check, options, pages, -(-max_tokens // PAGE_TOKENS))
    decoding = Decoding(
        pages,
        packed.page_bytes,
        CPU_STEP_TOKENS if checkpoint.torch_device.type == "cpu" else STEP_TOKENS,
        _end_tokens(model, tokenizer),
        defaults.defaults_of(model.generation_config),
        _chat_template(tokenizer),
        {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        _control_tokens(tokenizer),
    )
    splits = tokenizer.split_special_tokens
    text = TextDescription(task, serialized, vocabulary, max_tokens, decoding=decoding, splits_special_tokens=splits)
    grammars = Grammars(serialized, check.width, decoding.end_tokens, options.label)
    size = weight_bytes(model) + (pages + 1) * packed.page_bytes + fast.graph_bytes
    parameters = {"fast_paths": ", ".join(fast.passed)} if fast.passed else {}
    if lacked := ", ".join(defaults.not_applied(model.generation_config)):
        log.warning("%s generates without these settings of its generation_config.json: %s", options.label, lacked)
        parameters["generation_config_not_applied"] = lacked
    return Loaded(DecoderRunner(fast.logits, grammars, text, device), text, size, parameters)


def _pack(model: Any, vocabulary: int, device: torch.device) -> tuple[PackedModel, Probe]:
    """Refuses a model whose packed sequences do not get the logits that they get alone."""
    try:
        check = Probe(model, vocabulary, architecture.context_of(model.config, ()), device)
        packed = PackedModel(model, device)
        architecture.check_layers(model, packed.layers)
        packed.allocate(probe.PAGES, fill=torch.nan)
        check.check(packed.logits, probe.PAGES)
    except OdlaError:
        raise
    except Exception as failure:
        reason = f"it fails the self-check of sequences that share a batch: {first_line(failure)}"
        raise device_fault(failure) or architecture.refusal(model.config, reason) from failure
    return packed, check


def _count_pages(memory: int, page_bytes: int, context: int) -> int:
    """One more is spare, for padding."""
    if memory < 2 * page_bytes:
        raise Cause.TOO_LARGE.error(f"kv_cache_memory is {memory} bytes, and the model needs {2 * page_bytes} or more")
    return min(memory // page_bytes - 1, MOST_CONTEXTS * -(-context // PAGE_TOKENS))


def _end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    sources = model.generation_config, model.config.get_text_config(), tokenizer
    stated = [getattr(source, "eos_token_id", None) for source in sources]
    tokens = [token for each in stated for token in (each if isinstance(each, list | tuple) else [each])]
    return frozenset(token for token in tokens if token is not None and token >= 0)


def _chat_template(tokenizer: Any) -> str:
    template = tokenizer.chat_template or ""
    return str(template.get("default", "") if isinstance(template, dict) else template)


def _control_tokens(tokenizer: Any) -> frozenset[str]:
    """The special tokens, and the other added ones that it lists or else that its template writes."""
    if not getattr(tokenizer, "sanitize_control_tokens", False):  # older releases of transformers lack the option
        return frozenset()
    added, listed = tokenizer.added_tokens_decoder.values(), tokenizer.chat_control_tokens
    if listed is None:
        template = _chat_template(tokenizer)
        listed = [token.content for token in added if token.content in template and not token.content.isspace()]
    return frozenset(token.content for token in added if token.special or token.content in listed)
