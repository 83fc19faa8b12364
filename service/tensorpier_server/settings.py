"""The server's settings. A flag overrides a TENSORPIER_* variable, which overrides the config file."""

import ipaddress
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ByteSize, DirectoryPath, Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class SettingsError(Exception):
    """The settings are wrong; the text says which, and why."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TENSORPIER_", env_ignore_empty=True, frozen=True)

    models: DirectoryPath | None = Field(None, description="a folder of NAME.onnx or NAME/VERSION/model.onnx")
    model: Annotated[dict[str, str], NoDecode] = Field(
        {}, description="NAME=SOURCE, where SOURCE is a path or hf://OWNER/REPO/PATH; may be repeated"
    )
    example: bool = Field(False, description="also serve the example model 'colours'")
    config: Path | None = Field(None, description="a TOML file of these settings")
    device: str = Field("auto", description="auto or cpu")
    threads: int | None = Field(None, gt=0, description="threads for one run (default: every usable core)")
    host: str = Field("127.0.0.1", description="the address to listen on")
    http_port: Port = Field(8000, description="the HTTP port; 0 picks a free one")
    grpc_port: Port = Field(8001, description="the gRPC port; 0 picks a free one")
    allow_anonymous: bool = Field(False, description="serve callers without a key on an address beyond loopback")
    max_request: Size = Field("256MiB", description="the largest request, after decompression")  # type: ignore[assignment]
    max_response: Size = Field("1GiB", description="the largest result")  # type: ignore[assignment]
    max_queue: int = Field(1024, gt=0, description="how many requests one client may have waiting")
    max_queue_bytes: Size = Field("1GiB", description="how much input one client may have waiting")  # type: ignore[assignment]
    max_run_seconds: Seconds = Field(60, description="a run is stopped after this long")
    device_memory: Size | None = Field(None, description="a larger model is refused (default: the host's memory)")
    drain_seconds: Seconds = Field(25, description="how long accepted requests may take to finish after SIGTERM")

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    @field_validator("models", mode="before")
    @classmethod
    def _expand_home(cls, folder: object) -> object:
        return Path(folder).expanduser() if isinstance(folder, str) else folder

    @field_validator("model")
    @classmethod
    def _check_model_names(cls, sources: dict[str, str]) -> dict[str, str]:
        for name, source in sources.items():
            if not name or "/" in name or not source:
                raise ValueError(f"{name}={source} needs a name without '/' and a source")
        return sources

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.on_loopback and not self.allow_anonymous:
            raise ValueError(
                f"host {self.host} is not loopback, so anyone who can reach it could use the device; "
                "pass --allow-anonymous if that is what you want"
            )
        if self.http_port == self.grpc_port != 0:
            raise ValueError(f"http_port and grpc_port are both {self.http_port}")
        return self


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def load_settings(flags: Mapping[str, Any]) -> Settings:
    layers: list[Mapping[str, Any]] = [EnvSettingsSource(Settings)(), flags]
    if config := flags.get("config") or layers[0].get("config"):
        layers.insert(0, _read_config(Path(config).expanduser()))
    try:
        sources = {name: source for layer in layers for name, source in _named_sources(layer.get("model", {})).items()}
    except ValueError as failure:
        raise SettingsError(f"model: {failure}") from None
    try:
        return Settings(**{**{key: value for layer in layers for key, value in layer.items()}, "model": sources})
    except ValidationError as failure:
        raise SettingsError("\n".join(map(_describe, failure.errors()))) from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
        config = {key.lower().replace("-", "_"): value for key, value in written.items()}
        if len(config) < len(written):
            raise ValueError("a setting is given twice, in two spellings")
        if unknown := config.keys() - Settings.model_fields.keys():
            raise ValueError(f"unknown setting {min(unknown)!r}; the settings are {', '.join(Settings.model_fields)}")
        sources = _named_sources(config.get("model", {}))
    except (OSError, ValueError) as failure:
        raise SettingsError(f"{path}: {failure}") from None

    def beside_the_file(source: object) -> object:
        is_path = isinstance(source, str) and source and "://" not in source
        return str(path.parent / Path(str(source)).expanduser()) if is_path else source

    config["models"] = beside_the_file(config.get("models"))
    config["model"] = {name: beside_the_file(source) for name, source in sources.items()}
    return config


def _named_sources(given: object) -> Mapping[str, object]:
    """A table of sources from `a=x,b=y`, `["a=x", "b=y"]` or a table."""
    if isinstance(given, dict):
        return given
    pairs = given if isinstance(given, list) else str(given).split(",")
    sources: dict[str, str] = {}
    for pair in pairs:
        name, equals, source = (part.strip() for part in str(pair).partition("="))
        if not equals:
            raise ValueError(f"{pair!r} is not of the form NAME=SOURCE")
        if sources.setdefault(name, source) != source:
            raise ValueError(f"model {name!r} is given twice")
    return sources


def _describe(problem: Any) -> str:
    setting = ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        return f"{setting}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{setting}: {problem['msg']}, but it is {str(problem['input'])!r}"
