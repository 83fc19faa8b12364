"""The prompts of a request for generation, as token ids that leave room for their completions."""

from array import array
from typing import NamedTuple

from tensorpier.protocol import text
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.text import inputs
from tensorpier_server.engine.text.sampling import MAX_CHOICES, SamplingFields
from tensorpier_server.registry.text.model import TextModel
from tensorpier_server.registry.text.tokenizer import Tokenized
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.spec.text import PAGE_TOKENS
from tensorpier_server.tenants.tenant import Tenant

# JSON may spell a character in this many bytes.
_ESCAPED_BYTES = 6
_FIRST_TOKEN_CHARACTERS = 256
# Without max_tokens, truncation leaves one part in this many of the context for the completion.
_LEFT_BY_TRUNCATION = 4


class Prompt(NamedTuple):
    """A prompt's tokens, and the most that may be generated after them."""

    ids: "array[int]"
    most_tokens: int


def read_prompts(model: TextModel, given: Tensors, fields: SamplingFields) -> list["array[int]"]:
    """This blocks for as long as tokenizing takes."""
    assert model.tokenizer is not None
    tokenizer, label = model.tokenizer, model.target.label
    name = inputs.one_of(given, (text.TEXT_INPUT, text.MESSAGES, text.INPUT_IDS), label)
    if not 0 < (choices := inputs.count_of(given, name, MAX_CHOICES) * fields.n) <= MAX_CHOICES:
        raise Cause.BAD_REQUEST.error(f"the request asks for {choices} completions, and may have 1 to {MAX_CHOICES}")
    if name == text.INPUT_IDS:
        most = model.text.max_tokens
        if not fields.truncate and (longest := max(map(len, inputs.given_ids(model, given)))) > most:
            raise _too_long(model, longest, fields, Tokenized([]))
        return [_from_ids(model, ids, fields) for ids in inputs.given_ids(model, given)]
    if name == text.TEXT_INPUT:
        return [_from_text(model, inputs.decoded(each, "a prompt"), fields) for each in given[name]]
    if model.template is None:
        raise Cause.BAD_REQUEST.error(f"{label} has no chat template; send it a plain prompt, as to /v1/completions")
    if len(chat := given[name][0]) > (most := _ESCAPED_BYTES * tokenizer.most_characters):
        raise Cause.TOO_LARGE.error(f"messages is {len(chat)} bytes, and the limit for {label} is {most}")
    return [_from_chat(model, model.template.render(chat, fields.chat_template_kwargs), fields)]


def within_quota(model: TextModel, ids: "array[int]", fields: SamplingFields, tenant: Tenant) -> Prompt:
    """A sequence must fit its tenant's quota when it has that to itself, or it could never end."""
    assert model.text.decoding is not None
    most, page_bytes = fields.max_tokens or model.text.max_tokens - len(ids), model.text.decoding.page_bytes
    if tenant.policy.memory is None:
        return Prompt(ids, most)
    room = int(tenant.memory_left + tenant.page_bytes) // page_bytes * PAGE_TOKENS
    if len(ids) + most > room and tenant.caches:
        tenant.free_caches_for(tenant.policy.memory)
        return within_quota(model, ids, fields, tenant)
    if (needed := len(ids) + (fields.max_tokens or 1)) > room:
        raise Cause.OVER_QUOTA.error(
            f"the prompt and max_tokens come to {needed} tokens, but the quota of tenant {tenant.name!r} has room for "
            f"the keys and values of {max(room, 0)} (memory)"
        )
    return Prompt(ids, min(most, room - len(ids)))


def _from_text(model: TextModel, prompt: str, fields: SamplingFields) -> "array[int]":
    assert model.tokenizer is not None
    before, after = model.tokenizer.single.gaps
    ((ids, is_whole),) = model.tokenizer.encode([prompt], fields.truncate, keep_end=True)
    return _fitted(model, before, Tokenized(ids + after, is_whole), fields)


def _from_chat(model: TextModel, rendered: str, fields: SamplingFields) -> "array[int]":
    """The template has added the special tokens."""
    assert model.tokenizer is not None
    ((ids, is_whole),) = model.tokenizer.encode([rendered], fields.truncate, keep_end=True, is_chat=True)
    start = ids if is_whole else model.tokenizer.encode([rendered[:_FIRST_TOKEN_CHARACTERS]], False)[0].ids
    before = [token for token in start[:1] if token in model.tokenizer.special]
    return _fitted(model, before, Tokenized(ids[len(before) :], is_whole), fields)


def _from_ids(model: TextModel, ids: Array, fields: SamplingFields) -> "array[int]":
    assert model.tokenizer is not None
    before = [token for token in ids[:1].tolist() if token in model.tokenizer.special]
    return _fitted(model, before, Tokenized(ids[len(before) :][-model.text.max_tokens :].tolist()), fields)


def _fitted(model: TextModel, before: list[int], prompt: Tokenized, fields: SamplingFields) -> "array[int]":
    """Truncation keeps `before`, without which some models write nonsense, and the end of the rest."""
    ids, room = prompt.ids, model.text.max_tokens - (fields.max_tokens or 1) - len(before)
    if len(ids) > room:
        if not fields.truncate or room < 1:
            raise _too_long(model, len(before) + len(ids), fields, prompt)
        ids = ids[-(room if fields.max_tokens else room - room // _LEFT_BY_TRUNCATION) :]
    if not before and not ids:
        raise Cause.BAD_REQUEST.error("the prompt has no tokens")
    return array("i", before + ids)


def _too_long(model: TextModel, tokens: int, fields: SamplingFields, prompt: Tokenized) -> Exception:
    asked = f"max_tokens is {fields.max_tokens}" if fields.max_tokens else "a completion needs 1 more"
    assert model.text.decoding is not None
    why = ", by its kv_cache_memory" * (model.text.max_tokens == model.text.decoding.pages * PAGE_TOKENS)
    return Cause.BAD_REQUEST.error(
        f"the prompt has {'' if prompt.is_whole else 'over '}{tokens} tokens and {asked}, but the maximum context "
        f"length of {model.target.label} is {model.text.max_tokens} tokens{why}; "
        "ask for less, or set truncate to true"
    )
