"""The config that a model's `auto_complete_config` fills in."""

from __future__ import annotations

import json
from typing import Any

from tensorpier_server.ipc.instance_messages import INPUT_DEFAULTS, OUTPUT_DEFAULTS


class ModelConfig:
    """A model's config as Triton's JSON. A model may add to it, but not contradict what the operator wrote."""

    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"the config has a max_batch_size of {written}, and the model takes only {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("the model asks for dynamic_batching, and its config has sequence_batching")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, bool]) -> None:
        if unknown := set(transaction_policy_dict) - {"decoupled"}:
            raise ValueError(f"a model_transaction_policy has no {min(unknown)!r}")
        policy = self._config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise ValueError(f"the model sets {key} to {value}, and its config to {policy[key]}")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, INPUT_DEFAULTS)

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, OUTPUT_DEFAULTS)

    def _add(self, role: str, tensor: dict[str, Any], defaults: dict[str, Any]) -> None:
        needed = {"name", "data_type", "dims"}
        if wrong := (needed - set(tensor)) | (set(tensor) - needed - {"optional"}.intersection(defaults)):
            key = min(wrong)
            raise ValueError(f"an {role} {'needs' if key in needed else 'cannot have'} the property {key!r}")
        tensor = {**tensor, "dims": [int(size) for size in tensor["dims"]]}
        written = next((each for each in self._config[role] if each["name"] == tensor["name"]), None)
        if written is None:
            self._config[role].append({**defaults, **tensor})
            return
        for key, unset in (("data_type", "TYPE_INVALID"), ("dims", [])):
            if written[key] not in (unset, tensor[key]):
                raise ValueError(
                    f"the model gives {role} {tensor['name']!r} the {key} {tensor[key]}, and its config {written[key]}"
                )
        written.update(tensor)
