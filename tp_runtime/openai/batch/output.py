"""The output file. Every row says which job wrote it, so the file is all that a later run needs to resume."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from tp_plugins.errors import ConfigError
from tp_runtime.openai.batch.identity import Identity
from tp_runtime.openai.batch.progress import Progress
from tp_runtime.openai.batch.source import Source
from tp_runtime.openai.protocol.errors import ApiError

FORMAT = 1
_ROW_START = '{"id":"batch_req_'
_SYNC_SECONDS = 5.0


class _Version(msgspec.Struct):
    format: int


class _Stamp(_Version, omit_defaults=True):
    line: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
    input: str
    model: str
    adapter: tuple[str, str | None] | None = None  # its name and digest
    tokenizer: str | None = None  # the `other` digests of the model and the adapter
    templates: str | None = None  # their `templates` digests
    flags: list[str] | None = None


class _Row(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Any
    error: dict[str, Any] | None
    tp_runtime: Any


class Output:
    """Opening it locks it, checks its rows and records them in `progress`. Nothing changes unless all is well."""

    def __init__(self, path: Path, source: Source, identity: Identity) -> None:
        self.path, self._source, self.identity = path, source, identity
        self.rows = self.errors = 0
        self._synced = time.monotonic()
        if os.path.exists(path) and (not path.is_file() or path.samefile(source.path)):
            raise ConfigError(f"the output {path} must be a regular file, and not the input")
        with contextlib.ExitStack() as stack, self._writing():
            self.progress = stack.enter_context(contextlib.closing(Progress()))
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = stack.enter_context(path.open("ab", buffering=0))
            self._lock()
            self._resume()
            self._cleanup = stack.pop_all()

    def write_response(self, line: int, custom_id: str, adapter: str | None, body: dict[str, Any]) -> None:
        response = {"status_code": 200, "request_id": body["id"], "body": body}
        self._write(line, custom_id, response, None, adapter)

    def write_error(self, line: int, custom_id: str | None, error: ApiError) -> None:
        fields = {"code": error.code, "message": f"line {line}: {error.message}", "param": error.param, "line": line}
        self._write(line, custom_id, None, fields, None)
        self.errors += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._writing(), self._cleanup:
            os.fsync(self._file.fileno())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write the output {self.path}: {error.strerror}") from error

    def _stamp(self, line: int, adapter: str | None) -> _Stamp:
        model, digests = self.identity.model, None if adapter is None else self.identity.adapter(adapter)
        used = None if adapter is None else (adapter, digests.main if digests else None)
        tokenizer = model.other + (digests.other if digests else "")
        templates = model.templates + (digests.templates if digests else "")
        return _Stamp(FORMAT, line, self._source.digest, model.main, used, tokenizer, templates, self.identity.flags)

    def _write(
        self, line: int, custom_id: str | None, response: Any, error: dict[str, Any] | None, adapter: str | None
    ) -> None:
        stamp = self._stamp(line, adapter)
        data = msgspec.json.encode(_Row(f"batch_req_{secrets.token_hex(12)}", custom_id, response, error, stamp))
        data += b"\n"
        with self._writing():
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self.rows += 1

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another job is writing to {self.path}") from None
        except OSError:
            pass  # some cluster file systems have no locks

    def _resume(self) -> None:
        end, data = 0, b"\n"
        with self.path.open("rb") as file:
            for number, data in enumerate(file, 1):
                # Rows are appended in UTF-8. A power cut can leave half a character, and zeros.
                text = data.decode("utf-8-sig", "surrogateescape").strip().rstrip("\0")
                try:
                    if text:
                        self._keep(number, msgspec.json.decode(text, type=_Row))
                except (msgspec.DecodeError, ValueError, RecursionError):
                    if data.endswith(b"\n") or not _ROW_START.startswith(text[: len(_ROW_START)]):
                        raise self._refusal(f"its line {number} is not a row that a batch job wrote") from None
                    self._file.truncate(end)
                    return
                end += len(data.rstrip(b"\0"))
        if not data.endswith(b"\n"):
            self._file.truncate(end)
            self._file.write(b"\n" if text else b"")

    def _keep(self, number: int, row: _Row) -> None:
        if (version := msgspec.convert(row.tp_runtime, _Version).format) != FORMAT:
            raise self._refusal(f"it has format {version}, and this release knows format {FORMAT}")
        stamp = msgspec.convert(row.tp_runtime, _Stamp)
        if stamp.input != self._source.digest:
            raise self._refusal(f"it answers a different input than {self._source.path}")
        if stamp.model != self.identity.model.main:
            raise self._refusal("it was written by a different model, or with another dtype or quantisation")
        adapter = stamp.adapter[0] if stamp.adapter else None
        expected = self._stamp(stamp.line, adapter)
        if stamp.adapter != expected.adapter:
            raise self._refusal(f"it was written with a different adapter under the name {adapter!r}")
        if stamp.tokenizer not in (None, expected.tokenizer):
            raise self._refusal(f"its line {number} was written with different tokenizer files or end tokens")
        if stamp.templates not in (None, expected.templates):
            raise self._refusal(f"its line {number} was written with different chat templates")
        if stamp.flags is not None and stamp.flags != self.identity.flags:
            old, new = set(stamp.flags), set(self.identity.flags)
            changes = [*(f"with {flag}" for flag in old - new), *(f"without {flag}" for flag in new - old)]
            raise self._refusal(f"it was written {' and '.join(sorted(changes))}")
        if not self.progress.finish(stamp.line):
            raise self._refusal(f"its line {number} answers input line {stamp.line} for the second time")
        if row.custom_id is not None:
            self.progress.claim(row.custom_id, stamp.line)
        self.rows += 1
        self.errors += row.error is not None

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"cannot resume onto {self.path}: {reason}; choose another output, or delete this one")
