"""Which files make up a Hugging Face model, in a folder or on the hub."""

import json
import os
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.spec.backends import TRANSFORMERS

CONFIG = TRANSFORMERS.file_name
_MODULES, _ADAPTER, _INDEX = "modules.json", "adapter_config.json", ".index.json"
# In transformers' order of preference.
_WEIGHTS = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")
_CONFIGS_AND_TOKENIZERS = (
    *("config*.json", "generation_config.json", "*processor_config.json", "sentence_*_config.json", _MODULES),
    *("tokenizer*", "*vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("*.model", "*.spm", "*.tiktoken", "tekken.json", "bpe.codes", "dict.txt", "chat_template.*"),
)
_OWN_CODE = ("*.py", "*.json", "*.txt")  # with what it may read


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder holds a Hugging Face model's weights, if only in a form that is refused."""

    def has(name: str) -> bool:
        return os.path.lexists(folder / name)

    return has(_ADAPTER) or (has(CONFIG) and any(map(has, _WEIGHTS)))


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def files_in(folder: Path) -> list[str]:
    """Of the folder and of those directly in it, where sentence-transformers keeps its modules."""
    return [str(path.relative_to(folder)) for path in (*folder.glob("*"), *folder.glob("*/*")) if not path.is_dir()]


def needed_files(names: Collection[str], fetch: Callable[[str], Path], with_code: bool) -> list[str]:
    """Those of a model's files that loading it reads, with its weights in one format. `fetch` gives one of them."""
    if _ADAPTER in names:
        raise Cause.NOT_OFFERED.error(
            f"it is a PEFT adapter ({_ADAPTER}), which is not served; merge it into its base model, and save that"
        )
    if CONFIG not in names or not any(name in names for name in _WEIGHTS):
        raise _no_model(names)
    patterns = _CONFIGS_AND_TOKENIZERS + _OWN_CODE * with_code
    on_top = [name for name in names if "/" not in name and not name.endswith(_INDEX) and not name.startswith(".")]
    needed = [name for name in on_top if any(fnmatchcase(name, pattern) for pattern in patterns)]
    needed = [name for name in needed if with_code or not name.endswith(".py")]
    folders = _listed(fetch, _MODULES, lambda modules: [each["path"] for each in modules]) if _MODULES in names else []
    for prefix in dict.fromkeys(["", *(f"{PurePosixPath(folder)}/" for folder in folders if folder.strip("./"))]):
        needed += [name for name in [prefix + CONFIG] if name in names] + _weights(prefix, names, fetch)
    return list(dict.fromkeys(needed))


def _weights(prefix: str, names: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    found = next((prefix + name for name in _WEIGHTS if prefix + name in names), None)
    if found is None or not found.endswith(_INDEX):
        return [found] if found else []
    shards = sorted({prefix + name for name in _listed(fetch, found, lambda index: index["weight_map"].values())})
    if missing := [shard for shard in shards if shard not in names]:
        raise Cause.NOT_FOUND.error(f"its {found} names {quoted(missing[0])}, which is not in its folder")
    return [found, *shards]


def _listed(fetch: Callable[[str], Path], name: str, entries: Callable[[Any], Any]) -> list[str]:
    path = fetch(name)
    try:
        return [os.fspath(each) for each in entries(json.loads(path.read_bytes()))]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"its {name} is malformed ({type(failure).__name__}: {failure})") from None


def _no_model(names: Collection[str]) -> Exception:
    if quantised := [name for name in names if name.endswith(".gguf")]:
        return Cause.NOT_OFFERED.error(
            f"its weights are GGUF files, such as {quoted(min(quantised))}, which are not served; "
            "use the model that they were made from"
        )
    lacks = f"{_WEIGHTS[0]} or {_WEIGHTS[2]}" if CONFIG in names else CONFIG
    files = sorted((name for name in names if name.endswith((".onnx", ".pt2"))), key=len)
    advice = f"; to serve a file of it, such as {quoted(files[0])}, add that to its source" if files else ""
    return Cause.NOT_FOUND.error(f"it has no {lacks}{advice}")
