"""Tiny Hugging Face models with random weights, saved to folders without a network."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SENTENCES = [
    "The pier reaches far into the bay.",
    "Boats",
    "A busy client cannot starve another, and a fault costs only the request that caused it.",
    "Which way is the harbour?",
    "Grüße aus Köln, 你好 🌊",
    "One two three four five six seven eight nine ten, and then the same again from the start of the row.",
]
VOCABULARY = 384
PAD, START, END, UNKNOWN = range(4)
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + '\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)
# Families differ in their names for these, and a config keeps only those that it knows.
_SIZES = {
    **dict.fromkeys(["hidden_size", "embedding_size", "word_embed_proj_dim", "pooler_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "d_ff", "ffn_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # with the usual 0.02, attention is nearly uniform and hides mistakes
}


@cache
def _trained() -> str:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(_SPECIAL.values())
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(SENTENCES, trainer)
    return bpe.to_str()


def tokenizer(for_encoder: bool = False, type_ids: bool = False, **options):
    """Byte-level BPE. An encoder's wraps each text in <s> and </s>, and a decoder's has a chat template."""
    bpe = Tokenizer.from_str(_trained())
    if for_encoder:
        bpe.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", START), ("</s>", END)]
        )
    else:
        options.setdefault("chat_template", CHAT_TEMPLATE)
    names = ["input_ids", *["token_type_ids"] * type_ids, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, model_input_names=names, **_SPECIAL, **options)


def tiny_config(family: str, **overrides):
    """`family` is a `model_type`, such as bert or llama."""
    usual = transformers.AutoConfig.for_model(family)
    names = {usual.attribute_map.get(key, key): size for key, size in _SIZES.items()}
    sizes = {key: size for key, size in names.items() if key in usual.to_dict()}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
    return transformers.AutoConfig.for_model(family, **sizes | tokens | overrides)


def save(folder: Path, auto_class, config, own_tokenizer, seed: int = 0) -> Path:
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(seed)
    auto_class.from_config(config).save_pretrained(folder)
    own_tokenizer.save_pretrained(folder)
    return folder


def decoder(folder: Path, family: str = "llama", seed: int = 0, **config) -> Path:
    return save(folder, transformers.AutoModelForCausalLM, tiny_config(family, **config), tokenizer(), seed)


def encoder(folder: Path, family: str = "bert", seed: int = 0, labels: int = 0, **config) -> Path:
    """With no head, which is served as an embedder. With 1 label it is a reranker, and with more a classifier."""
    if labels:
        config["id2label"] = {at: f"class {at}" for at in range(labels)}
    auto_class = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    built = tiny_config(family, **config)
    return save(folder, auto_class, built, tokenizer(True, getattr(built, "type_vocab_size", 0) > 1), seed)


def embedder(folder: Path, family: str = "bert", pooling: str = "mean_tokens", prompts=None, **config) -> Path:
    """In sentence-transformers' older format, as most on the hub are. It normalises, and takes 128 tokens."""
    encoder(folder, family, **config)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    files = {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(modules)
        ],
        "sentence_bert_config.json": {"max_seq_length": 128, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": prompts or {}},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_mean_tokens": False,
            f"pooling_mode_{pooling}": True,
        },
    }
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    return folder
