"""Finding a model's or an adapter's files, and reading their metadata."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from tp_plugins.errors import TpRuntimeError
from tp_plugins.tensors import dtype_of
from tp_workers.weights.sources import FileTensor

_MAX_JSON_BYTES = 100 << 20  # the limit that safetensors sets on its header
_HUB_ID = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")
_NESTED = "*/*[!a]"  # the files of subfolders, except chat templates (.jinja)
_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8",
    "BOOL": "bool", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip

ErrorType = type[TpRuntimeError]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def find_folder(
    name: str | os.PathLike[str], patterns: Sequence[str], error: ErrorType, revision: str | None = None,
    commit_of: str | None = None,
) -> Path:  # fmt: skip
    """A local folder, or the files of a hub repository that match `patterns`, downloaded.

    A hub id may carry its revision, as `owner/name@revision`. `commit_of` names a file whose commit all the others
    are taken from, if it exists: a mirror may report a newer commit for a branch than the one that it holds.
    """
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise error(f"expected a folder or a hub id, not {name!r:.80}")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if revision is not None:
            raise error(f"{path} is a local folder, which has no revision {revision!r:.80}")
        return path.resolve()
    if os.path.exists(path):
        raise error(f"{path} is a file; give the folder that holds it")
    if not isinstance(name, str) or not (hub_id := _HUB_ID.fullmatch(name)):
        raise error(f"there is no folder {path}")
    if revision is not None and hub_id["revision"] not in (None, revision):
        raise error(f"{name} names one revision, and revision={revision!r:.80} another")
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    repository, commit = hub_id["repository"], (revision := hub_id["revision"] or revision)
    try:
        if commit_of:
            with contextlib.suppress(errors.EntryNotFoundError):
                commit = Path(hf_hub_download(repository, commit_of, revision=revision)).parent.name
        return Path(
            snapshot_download(repository, revision=commit, allow_patterns=list(patterns), ignore_patterns=_NESTED)
        )
    except Exception as cause:  # the hub's client lets its HTTP library's errors through
        what = f"its revision {revision!r:.80}" if revision else "it"
        raise error(f"{name} is not a folder, and the hub did not supply {what}: {cause}") from cause


def read_json(path: Path, error: ErrorType) -> dict[str, Any]:
    """A JSON object in any Unicode encoding, with or without a byte order mark."""
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise error(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MiB")
        value = json.loads(path.read_bytes())
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON: {cause}") from cause
    if not isinstance(value, dict):
        raise error(f"{path} must hold a JSON object")
    return value


def read_header(path: Path, error: ErrorType) -> dict[str, FileTensor]:
    """Where each tensor of a safetensors file lies, having checked that the file holds them all."""
    try:
        with path.open("rb") as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _MAX_JSON_BYTES):
                raise error(f"{path} is cut short or is not a safetensors file (a Git LFS pointer, perhaps)")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    except (msgspec.DecodeError, UnicodeDecodeError) as cause:
        raise error(f"{path} has a damaged safetensors header: {cause}") from cause
    tensors = {}
    for name, entry in entries.items():
        if entry.dtype not in _DTYPES:
            raise error(f"{name} in {path} has the unsupported type {entry.dtype}")
        dtype, (start, stop) = _DTYPES[entry.dtype], entry.data_offsets
        if min(start, *entry.shape, 0) < 0 or stop - start != math.prod(entry.shape) * dtype_of(dtype).itemsize:
            raise error(f"{path} has a damaged safetensors header: the size of {name} does not fit its shape")
        if 8 + length + stop > size:
            raise error(f"{path} is cut short: it has {size} bytes, and {name} ends at {8 + length + stop}")
        tensors[name] = FileTensor(entry.shape, dtype, str(path), 8 + length + start)
    return tensors
