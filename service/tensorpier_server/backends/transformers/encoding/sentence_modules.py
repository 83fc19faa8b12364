"""Reads what sentence-transformers saves beside a model, in the forms of its versions 2 to 6."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypedDict

import torch
from msgspec import Meta
from safetensors.torch import load_file

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.backends.transformers.checkpoint import Checkpoint, reading
from tensorpier_server.backends.transformers.encoding.pooling import MODES

Step = Callable[[torch.Tensor], torch.Tensor]

normalize: Step = partial(torch.nn.functional.normalize, dim=-1)

_POOLED = "sentence_embedding"
# Options of the Transformer module that change its results, by their older and newer names.
_OPTIONS_LACKED = (
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
)


class _Module(TypedDict):
    type: str
    path: Annotated[str, Meta(max_length=100, pattern=r"^[^\0]*$")]


class _Saved(TypedDict, total=False):
    prompts: dict[str, str | None] | None
    default_prompt_name: str | None
    truncate_dim: Annotated[int, Meta(ge=0, lt=2**31)] | None
    activation_fn: str | None


class _Transformer(TypedDict, total=False):
    max_seq_length: Annotated[float, Meta(ge=1)] | None
    modality_config: dict[str, dict[str, Any]] | None


class _Pooling(TypedDict, total=False):
    pooling_mode: str | list[str] | None
    include_prompt: bool


class SentenceModules:
    """A model's modules and prompts. One that sentence-transformers did not save has its defaults."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.saved: dict[str, Any] = checkpoint.json("config_sentence_transformers.json", _Saved)
        names = sorted(path.name for path in checkpoint.folder.glob("sentence_*_config.json"))
        self._transformer: dict[str, Any] = checkpoint.json(names[0], _Transformer) if names else {}
        self._modules = [(_kind(each["type"]), each["path"]) for each in checkpoint.json("modules.json", list[_Module])]
        if self._modules and (self._modules[0][0] != "Transformer" or self._modules[0][1].strip("./")):
            raise _not_served(*self._modules[0])
        self._refuse_other_inputs()
        self.max_tokens: int | None = self._transformer.get("max_seq_length")
        self.lower_case = bool(self._transformer.get("do_lower_case"))
        prompts = {"query": "", "document": "", **(self.saved.get("prompts") or {})}
        self.prompts: dict[str, str] = {name: prompt or "" for name, prompt in prompts.items()}
        default = self.saved.get("default_prompt_name")
        if default is not None and default not in self.prompts:
            raise Cause.BAD_REQUEST.error(f"its default_prompt_name, {quoted(str(default))}, is not among its prompts")
        self.default_prompt = self.prompts.get(default or "", "")

    def pooling(self) -> tuple[list[str], bool]:
        """An embedder's modes, and whether they take in the prompt."""
        if not self._modules:
            config = self._checkpoint.config
            is_causal = "".join(config.architectures or []).endswith("ForCausalLM") and getattr(
                config, "is_causal", True
            )
            return ["lasttoken" if is_causal else "mean"], True
        if len(self._modules) == 1:
            raise Cause.BAD_REQUEST.error("its modules.json has no Pooling, so it is not an embedder")
        kind, path = self._modules[1]
        if kind != "Pooling":
            raise _not_served(kind, path)
        if not (config := self._config(path, _Pooling)):
            raise Cause.NOT_FOUND.error(f"its folder lacks {path}/config.json, which says how it pools")
        older = [mode for name, mode in MODES.items() if config.get(f"pooling_mode_{name}")]
        modes = config.get("pooling_mode") or older or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        if unknown := [mode for mode in modes if mode not in MODES.values()]:
            raise Cause.NOT_OFFERED.error(f"its pooling mode {quoted(str(unknown[0]))} is not served")
        return modes, config.get("include_prompt", True)

    def after_pooling(self) -> list[Step]:
        steps = [self._step(kind, path) for kind, path in self._modules[2:]]
        if width := self.saved.get("truncate_dim"):
            steps.append(lambda vectors: vectors[:, :width])
        return steps

    def require_only_a_transformer(self) -> None:
        if len(self._modules) > 1:
            raise _not_served(*self._modules[1])

    def reranker_activation(self) -> Step:
        config = self._checkpoint.config
        return _activation(
            self.saved.get("activation_fn")
            or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
            or getattr(config, "sbert_ce_default_activation_function", None)
            or "torch.nn.Sigmoid"
        )

    def _config(self, path: str, form: Any = dict) -> Any:
        return self._checkpoint.json(f"{path}/config.json", form)

    def _step(self, kind: str, path: str) -> Step:
        config = self._config(path)
        if kind not in ("Normalize", "Dropout", "Dense", "LayerNorm") or any(
            config.get(key) not in (None, _POOLED) for key in ("module_input_name", "module_output_name")
        ):
            raise _not_served(kind, path)
        if kind in ("Normalize", "Dropout"):
            return normalize if kind == "Normalize" else torch.nn.Identity()
        with reading(f"its module {quoted(path)}"):
            module = _Dense(config) if kind == "Dense" else _LayerNorm(config)
            folder = self._checkpoint.folder / path
            if (folder / "model.safetensors").exists():
                module.load_state_dict(load_file(folder / "model.safetensors"))
            else:
                module.load_state_dict(torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True))
        return module.to(self._checkpoint.torch_device).requires_grad_(False)

    def _refuse_other_inputs(self) -> None:
        for key in _OPTIONS_LACKED:
            given = self._transformer.get(key)
            if given and not (isinstance(given, dict) and given.keys() == {"trust_remote_code"}):
                raise Cause.NOT_OFFERED.error(f"its sentence_bert_config.json sets {key}, which is not served")
        modalities = self._transformer.get("modality_config") or {}
        if "message" in modalities:
            raise Cause.NOT_OFFERED.error(
                "its sentence_bert_config.json puts texts through a chat template (the modality 'message'), "
                "which is not served"
            )
        output = modalities.get("text", {}).get("method_output_name")
        if modalities and output not in ("last_hidden_state", "logits"):
            raise Cause.NOT_OFFERED.error(
                f"its modality_config reads the output {quoted(str(output))}, which is not served"
            )


class _Dense(torch.nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = torch.nn.Linear(*sizes, bias=config.get("bias", True), dtype=torch.float32)
        self.activation_function = _activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: torch.nn.Module | None = None
        if config.get("use_residual"):
            projects = sizes[0] != sizes[1]
            self.residual = (
                torch.nn.Linear(*sizes, bias=False, dtype=torch.float32) if projects else torch.nn.Identity()
            )

    def forward(self, vectors: torch.Tensor) -> Any:
        result = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class _LayerNorm(torch.nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(config["dimension"], dtype=torch.float32)

    def forward(self, vectors: torch.Tensor) -> Any:
        return self.norm(vectors)


def _kind(class_path: str) -> str:
    """The library's own classes have moved between its versions."""
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else class_path


def _activation(class_path: str) -> torch.nn.Module:
    """Looked up and never imported, as a config may name anything."""
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.nn.") or name not in ("Identity", *torch.nn.modules.activation.__all__):
        raise Cause.NOT_OFFERED.error(f"its activation {quoted(class_path)} is not one of torch.nn's")
    with reading(f"its activation {name}"):
        activation: torch.nn.Module = getattr(torch.nn, name)()
    return activation.eval()


def _not_served(kind: str, path: str) -> OdlaError:
    where = f" in {quoted(path)}" if path else ""
    return Cause.NOT_OFFERED.error(
        f"its sentence-transformers module {quoted(kind)}{where} is not served at that place"
    )
