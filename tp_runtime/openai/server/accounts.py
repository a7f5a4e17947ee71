"""Whose a key is, and what it may use: the tenants file and `--api-key`."""

from __future__ import annotations

import fnmatch
import glob
import hashlib
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tp_plugins.errors import ConfigError
from tp_runtime.core.tenant import Tenant

OPERATOR = Tenant("--api-key")
_BASE = "base"  # as a pattern, the base model under each of its names
_MAX_FILE_BYTES = 16 << 20
# By name: the type, and the same in words. An error never quotes a value, which may be a key pasted by mistake.
_Digest = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]
_FIELDS: dict[str, tuple[Any, str]] = {
    "key_sha256": (_Digest | list[_Digest], "a key's SHA-256 in 64 hex digits, or a list of them"),
    "models": (list[Annotated[str, Meta(min_length=1)]], "a list of names or shell patterns"),
    "weight": (Annotated[float, Meta(ge=0.001, le=1_000_000)], "a number from 0.001 to 1,000,000"),
    "max_sequences": (Annotated[int, Meta(ge=1)], "a positive integer"),
}


@dataclass(frozen=True)
class Account:
    """The defaults are those of `--api-key`, or of anyone if the server has no keys."""

    tenant: Tenant = OPERATOR
    models: re.Pattern[str] | None = None  # None is every name
    max_sequences: int | None = None

    @property
    def is_operator(self) -> bool:
        return self.tenant is OPERATOR

    def may_use(self, name: str) -> bool:
        return self.models is None or bool(self.models.match(name))


class Accounts:
    """Keys are looked up by digest, so the time that it takes tells nothing of them."""

    def __init__(self, api_key: str | None, path: Path | None, base_names: Sequence[str]) -> None:
        self.path, self._base_names = path, base_names
        self._operator = {} if api_key is None else {_digest(api_key): Account()}
        self._by_digest = self._operator
        self.tenants: list[Account] = []
        self.reload()

    @property
    def is_open(self) -> bool:
        return not (self._operator or self.path)

    def find(self, key: str) -> Account | None:
        return Account() if self.is_open else self._by_digest.get(_digest(key))

    def is_shared(self, name: str, account: Account) -> bool:
        """Whether the name is another tenant's too. A key that opens every model shares none."""
        others = (other for other in self.tenants if other.tenant.name != account.tenant.name and other.models)
        return bool(account.models) and any(other.may_use(name) for other in others)

    def reload(self) -> None:
        """A bad file raises, and changes nothing."""
        if self.path is None:
            return
        file, by_digest, tenants = _File(self.path), dict(self._operator), []
        for name in file.tables:
            fields = file.fields(name)
            tenant = Tenant(name, fields.get("weight", 1.0))
            tenants.append(Account(tenant, self._compile(fields["models"]), fields.get("max_sequences")))
            digests = fields["key_sha256"]
            for digest in map(str.lower, [digests] if isinstance(digests, str) else digests):
                if digest == _digest(""):
                    raise file.error("has the digest of an empty key", name, "key_sha256")
                if (holder := by_digest.setdefault(digest, tenants[-1])) is not tenants[-1]:
                    raise file.error(f"has the same key as {holder.tenant.name}", name, "key_sha256")
        self._by_digest, self.tenants = by_digest, tenants

    def _compile(self, patterns: list[str]) -> re.Pattern[str] | None:
        if "*" in patterns:
            return None
        if _BASE in patterns:
            patterns = [*patterns, *map(glob.escape, self._base_names)]
        return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
            if len(data) > _MAX_FILE_BYTES:
                raise ConfigError(f"the tenants file {path} is larger than {_MAX_FILE_BYTES >> 20} MiB")
            self._text = data.decode("utf-8-sig")
            self.tables = tomllib.loads(self._text + "\n")
        except OSError as error:
            raise ConfigError(f"cannot read the tenants file {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{path}, line {line}: the file is not UTF-8") from None
        except (ValueError, RecursionError) as error:
            end = f"line {len(self._text.splitlines())}, the last"
            raise ConfigError(f"{path} is not valid TOML: {str(error).replace('end of document', end)}") from None
        if not self.tables:  # as it is for a moment while some editors save it
            raise ConfigError(f"the tenants file {path} has no tenants")

    def fields(self, name: str) -> dict[str, Any]:
        table, fields = self.tables[name], {}
        if not isinstance(table, dict):
            raise self.error("is not a table: each tenant starts with its name in brackets", name)
        if not name or not name.isprintable() or name == OPERATOR.name:
            raise self.error("cannot be a tenant's name", name)
        for field, value in table.items():
            if field not in _FIELDS:
                raise self.error(f"has the unknown field {field}; the fields are {', '.join(_FIELDS)}", name, field)
            kind, expected = _FIELDS[field]
            try:
                fields[field] = msgspec.convert(value, kind)
            except msgspec.ValidationError:
                raise self.error(f"has a wrong {field}: it must be {expected}", name, field) from None
        for field in ("key_sha256", "models"):
            if field not in fields:
                raise self.error(f"has no {field}", name)
        return fields

    def error(self, problem: str, name: str, field: str | None = None) -> ConfigError:
        """tomllib keeps no positions, so the line is searched for: the tenant's, and from there its field's."""
        patterns = [rf"""^[ \t\[]*["']?{re.escape(name)}["']?[ \t]*[=.\]]"""]
        if field:
            patterns.append(rf"""^[^#\n]*?(?<![\w-]){re.escape(field)}["']?[ \t]*=""")
        at = 0
        for pattern in patterns:
            if found := re.compile(pattern, re.MULTILINE).search(self._text, at):
                at = found.start()
        line = self._text.count("\n", 0, at) + 1
        return ConfigError(f"{self._path}, line {line}: {name!r} {problem}")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
