"""One `[tenants.NAME]` table of the config file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from tensorpier_server.common.sizes import Bytes

_KEY_SOURCES = ("key", "key_env", "key_file")

_withheld: dict[str, str] = {}


def environment() -> dict[str, str]:
    """The variables that the server was started with."""
    return _withheld | dict(os.environ)


def withhold(variables: Iterable[str]) -> None:
    """Keeps these from every process that is started from now on. A reload can still read them."""
    _withheld.update({name: os.environ.pop(name) for name in set(variables) if name in os.environ})


def _checked_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not text or not text.isascii() or not text.isprintable():
        raise ValueError("a key must be one line of printable ASCII, and not empty")
    if re.fullmatch(r"\$\w+|\$\{.*\}", text):
        raise ValueError("variables are not expanded here; name the variable in key_env")
    return SecretStr(text)


Key = Annotated[SecretStr, AfterValidator(_checked_key)]


def read_key_file(path: object) -> str:
    try:
        return Path(str(path)).expanduser().read_text("utf-8-sig", errors="replace")
    except (OSError, RuntimeError) as failure:
        # Not the path: a key that was put here by mistake would reach the log.
        raise ValueError(f"key_file cannot be read: {getattr(failure, 'strerror', failure)}") from None


class TenantSettings(BaseModel):
    """A tenant's key, weight, limits and rights, as the operator wrote them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    key: Key | None = None
    key_env: str | None = Field(default=None, repr=False)  # where `key` came from
    weight: float = Field(default=1.0, ge=0.001, le=1_000_000)
    memory: Annotated[Bytes, Field(ge=0)] | None = None
    rate_limit: float | None = Field(default=None, ge=0.0001, le=1e9)  # requests a second
    max_queue: int | None = Field(default=None, gt=0)
    max_queue_bytes: Annotated[Bytes, Field(gt=0)] | None = None
    models: tuple[str, ...] | None = None
    upload: bool = False
    admin: bool = False

    @model_validator(mode="before")
    @classmethod
    def _fetch_key(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            raise ValueError("a tenant must be a table, such as [tenants.search] with key = ...")
        table = dict(table)
        if len(given := [source for source in _KEY_SOURCES if source in table]) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        if "key_file" in table:
            table["key"] = read_key_file(table.pop("key_file"))
        if "key_env" in table:
            table["key"] = environment().get(str(table["key_env"]))
            if table["key"] is None:
                raise ValueError("the variable that key_env names is not set")
        return table

    @field_validator("models", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names
