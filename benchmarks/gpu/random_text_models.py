"""Folders of Hugging Face models with random weights, written without a network."""

import itertools
import json

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from benchmarks import prose

_LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_TINY = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_IDS = {f"{name}_id": at for at, name in enumerate(_SPECIAL)}
_CHAT_TEMPLATE = "{% for message in messages %}{{ bos_token + message.content + eos_token }}{% endfor %}{{ bos_token }}"
_SHARD_TENSORS, _MOST_OFFSET = 32, 2**20


def llama(folder, tiny):
    """Llama 3's 8B, in BF16."""
    config = transformers.LlamaConfig(**_LLAMA_8B | (_TINY if tiny else {}), **_IDS)
    _save_weights(folder, transformers.LlamaForCausalLM, config, torch.bfloat16)
    _save_tokenizer(folder, _tokenizer(config.vocab_size), chat_template=_CHAT_TEMPLATE)


def bert(folder, tiny):
    """BERT-base with no head, which is served as an embedder, in FP16."""
    config = transformers.BertConfig(**_TINY if tiny else {}, **_IDS)
    _save_weights(folder, transformers.BertModel, config, torch.float16)
    tokenizer, ends = _tokenizer(config.vocab_size), [("<s>", config.bos_token_id), ("</s>", config.eos_token_id)]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    _save_tokenizer(folder, tokenizer)


def _save_weights(folder, model_class, config, dtype):
    """Each matrix is a slice of one draw, since drawing billions of numbers would take minutes."""
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in model_class(config).state_dict().items()}
    torch.manual_seed(0)
    drawn = torch.randn(max(shape.numel() for shape in shapes.values()) + _MOST_OFFSET)
    drawn = drawn.mul_(config.initializer_range).to(dtype)

    def weights(name):
        if len(shape := shapes[name]) == 1:
            return torch.full(shape, float(name.endswith("weight")), dtype=dtype)
        return drawn[torch.randint(_MOST_OFFSET, ()) :][: shape.numel()].view(shape).clone()

    config.architectures, config.dtype = [model_class.__name__], dtype
    config.save_pretrained(folder)
    shards = {name: f"model-{at // _SHARD_TENSORS}.safetensors" for at, name in enumerate(shapes)}
    for shard, names in itertools.groupby(shards, shards.get):
        safetensors.torch.save_file({name: weights(name) for name in names}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def _tokenizer(size):
    """Byte-level BPE that knows the benchmark's words. Made-up words fill it, so that every id has a text."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": list(_SPECIAL.values()), "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    bpe.train_from_iterator([message["content"] for message in next(prose.chats(words=10_000))], trainer)
    described = json.loads(bpe.to_str())
    described["model"]["vocab"] |= {f"Ġw{at}": at for at in range(bpe.get_vocab_size(), size)}
    return Tokenizer.from_str(json.dumps(described))


def _save_tokenizer(folder, tokenizer, **options):
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL, **options).save_pretrained(folder)
