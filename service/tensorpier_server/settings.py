"""The server's settings. A flag overrides a TENSORPIER_* variable, which overrides the config file."""

import ipaddress
import json
import os
import re
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    DirectoryPath,
    Field,
    FilePath,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from tensorpier_server.common.plugin_sources import is_file
from tensorpier_server.common.sizes import Bytes
from tensorpier_server.common.store_urls import StoreUrl, is_store_url, parse_store_url
from tensorpier_server.spec.backends import BY_SUFFIX
from tensorpier_server.spec.model_settings import ModelTable
from tensorpier_server.tenants.config import Key, TenantSettings, environment, read_key_file
from tensorpier_server.tenants.tenant import ANONYMOUS

_MOST_FRONTENDS = 64
_WEEK_SECONDS = 7 * 24 * 3600


def _parse_frontends(given: object) -> int | str:
    text = str(given).strip().lower()
    if text != "auto" and not (text.isdecimal() and 0 < int(text) <= _MOST_FRONTENDS):
        raise ValueError(f"it must be auto or a number from 1 to {_MOST_FRONTENDS}, but it is {text[:20]!r}")
    return text if text == "auto" else int(text)


def _parse_repository(given: object) -> Path | StoreUrl:
    if isinstance(given, StoreUrl):
        return given
    if not isinstance(given, str | Path):
        raise ValueError("each must be a path, or an s3:// or gs:// address")
    if "://" in str(given):
        return parse_store_url(str(given))
    folder = Path(given).expanduser()
    # A volume or a link may yet appear at an absolute path, so the start waits for that.
    may_appear = not folder.exists() and (folder.is_symlink() or (folder.is_absolute() and folder.parent.is_dir()))
    if not folder.is_dir() and not may_appear:
        raise ValueError(f"Path does not point to a directory, but it is {str(folder)!r}")
    return folder


def _parse_origin(given: str) -> str:
    """As a browser writes it in the header `Origin`."""
    if given == "*":
        return given
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?/?", origin := given.lower()):
        raise ValueError(f"each must be *, or a scheme and a host such as http://localhost:3000, but one is {given!r}")
    parts = urlsplit(origin)
    port = "" if parts.port in (None, {"http": 80, "https": 443}.get(parts.scheme)) else f":{parts.port}"
    host = re.sub(r":[0-9]+$", "", parts.netloc)
    return f"{parts.scheme}://{host.encode('idna').decode()}{port}"


Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[Bytes, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Frontends = Annotated[int | Literal["auto"], PlainValidator(_parse_frontends)]
Repository = Annotated[Path | StoreUrl, PlainValidator(_parse_repository)]
Origin = Annotated[str, AfterValidator(_parse_origin)]
_ANY_CASE = BeforeValidator(lambda given: str(given).lower())
LogFormat = Annotated[Literal["text", "json"], _ANY_CASE]
LogLevel = Annotated[Literal["info", "warning", "error"], _ANY_CASE]
ControlMode = Annotated[Literal["none", "poll", "explicit"], _ANY_CASE]

_ADMIN = "admin"
_PATHS = ("key_file", "tls_cert", "tls_key", "tls_client_ca", "state_dir", "upload_dir", "kernel_cache")
# Their values look like a model's source.
_TAKE_MODELS = ("source", "models", "model_repository", "model_store", "user_op")
_NAMES_A_SECRET = re.compile(r"(^|_)(key|apikey|token|secret|password)s?(_env|_file)?$")


class SettingsError(Exception):
    """The settings are wrong; the text says which, and why."""


class Settings(BaseSettings):
    """Every setting of the server. Each field is also a flag, a variable and a key of the config file."""

    model_config = SettingsConfigDict(env_prefix="TENSORPIER_", env_ignore_empty=True, frozen=True)

    models: Annotated[list[Repository], NoDecode] = Field(
        [], description="a folder, s3:// or gs:// of NAME.onnx, NAME.pt2 or NAME/VERSION/model.onnx; may be repeated"
    )
    model: Annotated[dict[str, ModelTable], NoDecode] = Field(
        {}, description="NAME=SOURCE, where SOURCE is a path, s3://, gs:// or hf://OWNER/REPO/PATH; may be repeated"
    )
    require_named_models: bool = Field(False, description="exit if one that --model names fails to load at the start")
    model_control_mode: ControlMode = Field(
        "none", description="none loads every model, poll also follows their files, explicit loads those of load_model"
    )
    load_model: Annotated[list[str], NoDecode] = Field(
        [], description="a model that explicit mode loads at the start, or * for all; may be repeated"
    )
    repository_poll_secs: Seconds = Field(15, description="how often poll mode looks for changes")
    exit_on_error: bool = Field(False, description="exit if any model fails to load at the start")
    strict_readiness: bool = Field(False, description="be ready only while no model has failed to load")
    example: bool = Field(False, description="also serve the example model 'colours'")
    user_op: Annotated[list[str], NoDecode] = Field(
        [], description="a Python file, module:object or entry point that defines an op; may be repeated"
    )
    kernel_cache: Path | None = Field(
        None, description="for compiled ops and models (default: ~/.cache/tensorpier/kernels)"
    )
    portable_kernels: bool = Field(False, description="use kernels for a standard CPU level, not for this very CPU")
    config: Path | None = Field(None, description="a TOML file of these settings")
    device: Annotated[list[str], NoDecode] = Field(
        ["auto"], min_length=1, description="auto, cpu, torch-cpu, nvidia:0 and so on; may be repeated"
    )
    exact_fp32: bool = Field(False, description="keep FP32 models from rounding to TF32, as their frameworks do")
    threads: int | None = Field(None, gt=0, description="threads for one run (default: every usable core)")
    host: str = Field("127.0.0.1", description="the address to listen on")
    http_port: Port = Field(8000, description="the HTTP port; 0 picks a free one")
    grpc_port: Port = Field(8001, description="the gRPC port; 0 picks a free one")
    frontends: Frontends = Field("auto", description="how many processes serve the ports; auto goes by the cores")
    key: Key | None = Field(None, description="the key of a tenant named admin; prefer the variable to the flag")
    key_file: Path | None = Field(None, description="a file that holds that key")
    tenants: Annotated[dict[str, TenantSettings], NoDecode] = Field(
        {}, description="the [tenants.NAME] tables of the config file, as JSON"
    )
    allow_anonymous: bool = Field(False, description="serve callers without a key beside keys, or beyond loopback")
    allowed_origins: Annotated[list[Origin], NoDecode] = Field(
        [], description="a site whose web pages may call the server (CORS), or * for any; may be repeated"
    )
    idle_timeout_seconds: Seconds = Field(120, le=_WEEK_SECONDS, description="how long an idle connection is kept")
    tls_cert: FilePath | None = Field(None, description="a PEM certificate chain, which puts HTTP and gRPC on TLS")
    tls_key: FilePath | None = Field(None, description="its PEM private key")
    tls_client_ca: FilePath | None = Field(None, description="require client certificates that this PEM CA signed")
    max_request: Size = Field("256MiB", description="the largest request, after decompression")  # type: ignore[assignment]
    max_response: Size = Field("1GiB", description="the largest result")  # type: ignore[assignment]
    max_queue: int = Field(1024, gt=0, description="how many requests one tenant may have waiting")
    max_queue_bytes: Size = Field("1GiB", description="how much input one tenant may have waiting")  # type: ignore[assignment]
    max_bytes_in_flight: Size | None = Field(
        None, description="all requests and replies together (default: an eighth of the host's memory, up to 4GiB)"
    )
    max_run_seconds: Seconds = Field(60, description="a run, or the load of an upload, is stopped after this long")
    run_memory: Size | None = Field(None, description="what one run may allocate (default: a quarter of the device's)")
    device_memory: Size | None = Field(
        None, description="for models and resident tensors, on each device (default: 70% of it, half of a CPU's)"
    )
    system_shared_memory: bool = Field(False, description="let clients register POSIX shared memory on this host")
    standby_worker: bool | None = Field(
        None, description="keep a spare worker ready to replace a dead one (default: where PyTorch is used)"
    )
    short_lane: bool = Field(True, description="let short requests run beside a long one")
    local_shared_memory: bool = Field(True, description="let the SDK on this host pass tensors in shared memory")
    lease_seconds: Seconds = Field(120, description="how long an unused, unrenewed resident tensor lasts")
    quarantine_seconds: Seconds = Field(300, description="how long a repeat offender is barred from a model or op")
    state_dir: Path | None = Field(
        None, description="keeps uploads, loads and usage (default: ~/.local/state/tensorpier/HTTP_PORT)"
    )
    upload_dir: DirectoryPath | None = Field(None, description="for the files of uploads (default: in state_dir)")
    drain_seconds: Seconds = Field(25, description="how long accepted requests may take to finish after SIGTERM")
    open_metrics: bool = Field(False, description="serve all of /metrics without a key")
    log_format: LogFormat = Field("text", description="text, or json for one object a line")
    log_level: LogLevel = Field("info", description="the least that the server's process logs: info, warning or error")
    access_log: bool = Field(False, description="log a line for each request")
    drain_delay_seconds: float = Field(
        0, ge=0, allow_inf_nan=False, description="how long to go on serving after SIGTERM, though not ready"
    )

    @property
    def key_variables(self) -> list[str]:
        """The names of the variables that hold its keys."""
        ours = [name for name in os.environ if name.upper() in ("TENSORPIER_KEY", "TENSORPIER_TENANTS")]
        return ours + [tenant.key_env for tenant in self.tenants.values() if tenant.key_env]

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    def model_tables(self, default_sources: Mapping[str, str]) -> dict[str, ModelTable]:
        """The `model` tables, with these sources for the models that are given none."""
        defaults = {name: ModelTable(source=source) for name, source in default_sources.items()}
        sourced = {name: table for name, table in self.model.items() if table.source or name not in defaults}
        return {name: table.overridden_by(self.model.get(name, table)) for name, table in defaults.items()} | sourced

    @property
    def _makes_admin(self) -> bool:
        """Whether `key` creates the tenant `admin`. Not if it is a listed tenant's: clients read the same variable."""
        return self.key is not None and all(tenant.key != self.key for tenant in self.tenants.values())

    def all_tenants(self) -> dict[str, TenantSettings]:
        """The tenants with keys, and `anonymous` if callers without a key are served."""
        tenants = dict(self.tenants)
        if self._makes_admin:
            tenants[_ADMIN] = TenantSettings(key=self.key, admin=True, upload=True)
        has_keys = bool(tenants.keys() - {ANONYMOUS})
        if self.allow_anonymous or not has_keys:
            trusted = self.on_loopback and not has_keys
            written = tenants[ANONYMOUS].model_dump(exclude_unset=True) if ANONYMOUS in tenants else {}
            tenants[ANONYMOUS] = TenantSettings(**{"admin": trusted, "upload": trusted, **written})
        return tenants

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, given: dict[str, Any]) -> dict[str, Any]:
        prepared = given | {name: Path(given[name]).expanduser() for name in _PATHS if isinstance(given.get(name), str)}
        if given.get("key_file") is not None:
            if given.get("key") is not None:
                raise ValueError("give only one of key and key_file")
            prepared["key"] = read_key_file(given["key_file"])
        return prepared

    @field_validator("tenants", mode="before")
    @classmethod
    def _parse_tenants(cls, tenants: object) -> object:
        return json.loads(tenants) if isinstance(tenants, str) else tenants

    @field_validator("models", mode="before")
    @classmethod
    def _list_folders(cls, folders: object) -> list[object]:
        return _one_or_more(folders)

    @field_validator("device", "load_model", "allowed_origins", mode="before")
    @classmethod
    def _list_names(cls, names: object) -> list[str]:
        return [name for entry in _listed(names) for name in _listed(entry)]

    @field_validator("model")
    @classmethod
    def _check_models(cls, tables: dict[str, ModelTable]) -> dict[str, ModelTable]:
        for name, table in tables.items():
            if is_store_url(table.source):
                parse_store_url(str(table.source))
            if not name or "/" in name:
                raise ValueError(f"{name!r} cannot name a model: it needs a name without '/'")
        return tables

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self._check_tenants()
        if not self.on_loopback and not self.allow_anonymous and ANONYMOUS in self.all_tenants():
            raise ValueError(
                f"host {self.host} is not loopback, so anyone who can reach it could use the device; "
                "set TENSORPIER_KEY or give tenants keys, or pass --allow-anonymous if that is what you want"
            )
        if (self.tls_cert is None) != (self.tls_key is None) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both tls_cert and tls_key")
        if self.load_model and self.model_control_mode != "explicit":
            raise ValueError("load_model needs model_control_mode explicit; in any other, every model loads")
        if self.http_port == self.grpc_port != 0:
            raise ValueError(f"http_port and grpc_port are both {self.http_port}")
        return self

    def _check_tenants(self) -> None:
        owners = {self.key: "key"} if self._makes_admin else {}
        if self._makes_admin and _ADMIN in self.tenants:
            raise ValueError(f"tenants.{_ADMIN}: the setting key (TENSORPIER_KEY) already makes a tenant of this name")
        for name, tenant in self.tenants.items():
            if not name or not name.isprintable():
                raise ValueError(f"tenants: the name {name!r} must be printable, and not empty")
            if name == ANONYMOUS:
                continue
            if tenant.key is None:
                raise ValueError(f"tenants.{name}.key is missing; give key, key_env or key_file")
            if (owner := owners.setdefault(tenant.key, f"tenants.{name}.key")) != f"tenants.{name}.key":
                raise ValueError(f"tenants.{name}.key is the same as {owner}")
        if (anonymous := self.tenants.get(ANONYMOUS)) is not None:
            if anonymous.key is not None or anonymous.admin:
                raise ValueError(f"tenants.{ANONYMOUS} is for callers without a key, and takes neither key nor admin")
            if owners and not self.allow_anonymous:
                raise ValueError(f"tenants.{ANONYMOUS} beside tenants with keys needs allow_anonymous = true")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def load_settings(flags: Mapping[str, Any], pinned: Mapping[str, Any] | None = None) -> Settings:
    """Reads the config file, the variables and `flags`. `pinned` replaces any of them, as a reload needs."""
    if any(name.upper().startswith("TENSORPIER_TENANTS_") for name in os.environ):
        raise SettingsError("tenants cannot be set a variable at a time; give TENSORPIER_TENANTS as JSON")
    try:
        return _combine_layers(flags, pinned or {})
    except (OSError, RuntimeError) as failure:  # not its text, as a key may have been put where a path belongs
        raise SettingsError(f"a path in the settings is unusable: {getattr(failure, 'strerror', failure)}") from None


def misspelled_variables() -> dict[str, str]:
    """TENSORPIER_* variables that are close to a setting's, each with that one. Others may be the SDK's."""
    known = [name.upper() for name in Settings.model_fields]
    given = {
        name: name.upper().removeprefix("TENSORPIER_") for name in os.environ if name.upper().startswith("TENSORPIER_")
    }
    close = {name: get_close_matches(rest, known, 1, 0.85) for name, rest in given.items() if rest not in known}
    return {name: f"TENSORPIER_{matches[0]}" for name, matches in close.items() if matches}


def replaced_collections(flags: Mapping[str, Any]) -> list[str]:
    """The lists and tables that are given in several places, of which only the last counts."""
    layers = _layers(flags)
    return [name for name in ("models", "tenants") if sum(bool(layer.get(name)) for layer in layers) > 1]


def _layers(flags: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    variables = EnvSettingsSource(Settings)
    variables.env_vars = {name.lower(): value for name, value in environment().items() if value}
    layers: list[Mapping[str, Any]] = [variables(), flags]
    if config := flags.get("config") or layers[0].get("config"):
        layers.insert(0, _read_config(Path(config).expanduser()))
    return layers


def _combine_layers(flags: Mapping[str, Any], pinned: Mapping[str, Any]) -> Settings:
    layers = _layers(flags)
    models: dict[str, object] = {}
    try:
        for layer in layers:
            for name, given in _named_sources(layer.get("model", {})).items():
                table = models.get(name)  # a flag or a variable replaces the source of the file's table, and no more
                models[name] = table | {"source": given} if isinstance(table, dict) else given
    except ValueError as failure:
        raise SettingsError(f"model: {failure}") from None
    user_ops = list(dict.fromkeys(source for layer in layers for source in _listed(layer.get("user_op", []))))
    combined = {key: value for layer in layers for key, value in layer.items()} | {"model": models, "user_op": user_ops}
    try:
        return Settings(**{**combined, **pinned})
    except ValidationError as failure:
        raise SettingsError("\n".join(map(_describe, failure.errors()))) from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = _respelled(tomllib.loads(path.read_text("utf-8-sig")))
        if unknown := config.keys() - Settings.model_fields.keys():
            close = get_close_matches(min(unknown), Settings.model_fields, 1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(Settings.model_fields)}"
            raise ValueError(f"unknown setting {min(unknown)!r}; {hint}")
        named = _named_sources(config.get("model", {}))
        models = {name: _model_table(name, given, path.parent) for name, given in named.items()}
        tenants = config["tenants"] if isinstance(config.get("tenants"), dict) else {}
        tables = {name: _respelled(table) for name, table in tenants.items() if isinstance(table, dict)}
        tenants.update(tables)
    except (OSError, ValueError) as failure:
        raise SettingsError(f"{path}: {failure}") from None

    def beside_the_file(source: object) -> object:
        is_path = isinstance(source, str) and source and "://" not in source
        return str(path.parent / Path(str(source)).expanduser()) if is_path else source

    for group, names in (([config], _PATHS), (tables.values(), ("key_file",)), (models.values(), ("source",))):
        for table in (table for table in group if isinstance(table, dict)):
            table.update({name: beside_the_file(table[name]) for name in names if name in table})
    config["model"] = models
    config["models"] = list(map(beside_the_file, _one_or_more(config.get("models", []))))
    user_ops = _listed(config.get("user_op", []))
    config["user_op"] = [beside_the_file(source) if is_file(source) else source for source in user_ops]
    return config


def _model_table(name: str, given: object, base: Path) -> object:
    if isinstance(given, dict):
        return _respelled(given)
    # Taken for a model, a setting would be lost, and a key would be logged as a missing file.
    spelled = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name.strip()).lower()
    settings = {*Settings.model_fields, *ModelTable.model_fields, *_TAKE_MODELS}
    is_setting = spelled in settings or _NAMES_A_SECRET.search(spelled)
    if is_setting and not (isinstance(given, str) and _is_plainly_a_model(spelled, given, base)):
        raise ValueError(
            f"{name} is inside [model], where each line names a model; the server's settings go above the first "
            f"table, and a model's in its own. A model called {name} needs a table, [model.{name}]"
        )
    return {"source": given} if isinstance(given, str) else given


def _is_plainly_a_model(name: str, source: str, base: Path) -> bool:
    if name == "key" or name in _TAKE_MODELS:
        return False
    is_folder = name not in _PATHS and os.path.isdir(base / source)  # noqa: PTH112 (it never raises)
    return is_folder or source.startswith(("hf://", "s3://", "gs://")) or Path(source).suffix in BY_SUFFIX


def _respelled(written: dict[str, Any]) -> dict[str, Any]:
    table = {key.lower().replace("-", "_"): value for key, value in written.items()}
    if len(table) < len(written):
        raise ValueError("a setting is given twice, in two spellings")
    return table


def _one_or_more(given: object) -> list[object]:
    return given if isinstance(given, list) else [given]


def _listed(given: object) -> list[str]:
    return [str(entry).strip() for entry in (given if isinstance(given, list) else str(given).split(","))]


def _named_sources(given: object) -> Mapping[str, object]:
    """A table of sources from `a=x,b=y`, `["a=x", "b=y"]` or a table."""
    if isinstance(given, dict):
        return given
    if isinstance(given, list) and not all(isinstance(pair, str) for pair in given):
        raise ValueError("model must be a list of NAME=SOURCE, or tables such as [model.NAME]")
    sources: dict[str, str] = {}
    for pair in _listed(given):
        name, equals, source = (part.strip() for part in pair.partition("="))
        if not equals:
            raise ValueError(f"{pair!r} is not of the form NAME=SOURCE")
        if sources.setdefault(name, source) != source:
            raise ValueError(f"model {name!r} is given twice")
    return sources


def _describe(problem: Any) -> str:
    setting = ".".join(part for part in problem["loc"] if isinstance(part, str))
    of_a_model = setting.startswith("model.")
    if problem["type"] == "value_error":
        return f"{setting}: {problem['ctx']['error']}".removeprefix(": ")
    if problem["type"] == "extra_forbidden":
        tenants = f"a tenant has key_file, {', '.join(TenantSettings.model_fields)}"
        models = f"a model has {', '.join(ModelTable.model_fields)}"
        return f"{setting}: unknown setting; {models if of_a_model else tenants}"
    if (
        setting.endswith(("key", "key_env"))
        or setting == "tenants"
        or of_a_model
        or isinstance(problem["input"], dict | list)
    ):
        return f"{setting}: {problem['msg']}"  # what came may be, or hold, a key
    return f"{setting}: {problem['msg']}, but it is {str(problem['input'])!r}"
