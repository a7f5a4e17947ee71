"""The folder that `tp-runtime build` writes: each rank's TensorRT plans, and a manifest that names the model."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tp_plugins.errors import ConfigError, ModelError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.files import read_json
from tp_runtime.loader.executor_config import ExecutorConfig, make_executor_config
from tp_runtime.logger import progress_bar
from tp_runtime.options import Options
from tp_workers.protocol.messages import Prebuilt, Toolchain

MANIFEST = "engine_manifest.json"
FORMAT_VERSION = 1
_PLANS = "rank*/*.engine"
_MAX_PLAN_BYTES = 1 << 30
# The options that decide what the plans compute. The manifest's others are defaults.
_FIXED = ("tensor_parallel_size", "engine", "dtype", "quantization", "revision", "hf_overrides")
_ADVICE = "run `tp-runtime build` again"

Key = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
Model = str | os.PathLike[str]


class Manifest(msgspec.Struct, frozen=True):
    format_version: int
    model: str  # a folder or a hub id
    options: dict[str, Any]
    toolchain: Toolchain
    ranks: list[dict[Key, str]]  # the SHA-256 of each plan, by its key


@dataclass(frozen=True)
class EngineFolder:
    path: Path
    manifest: Manifest

    @classmethod
    def find(cls, model: Model) -> EngineFolder | None:
        """None if `model` is anything other than an engine folder."""
        if not isinstance(model, str | os.PathLike) or not os.path.isdir(path := Path(os.path.expanduser(model))):
            return None
        if not os.path.lexists(path / MANIFEST):
            if any(path.glob(_PLANS)) and not (path / "config.json").exists():
                raise ModelError(f"{path} has TensorRT plans but no {MANIFEST}; {_ADVICE}")
            return None
        content = read_json(path / MANIFEST, ModelError)
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise ModelError(f"{path / MANIFEST} has format_version {version}, but this release reads {FORMAT_VERSION}")
        try:
            manifest = msgspec.convert(content, Manifest)
            options = Options.parse(manifest.options)
        except (msgspec.ValidationError, ConfigError) as error:
            raise ModelError(f"{path / MANIFEST} is damaged: {error}; {_ADVICE}") from error
        if (options.engine, options.tensor_parallel_size) != ("tensorrt", len(manifest.ranks)):
            raise ModelError(
                f"{path / MANIFEST} is damaged: it lists TensorRT plans for {len(manifest.ranks)} ranks, but has "
                f"engine={options.engine} and tensor_parallel_size={options.tensor_parallel_size}; {_ADVICE}"
            )
        return cls(path.resolve(), manifest)

    def options(self, given: dict[str, Any]) -> Options:
        built, asked = Options.parse(self.manifest.options), Options.parse(given)
        for name in _FIXED:
            if name in given and getattr(asked, name) not in ("auto", getattr(built, name)):
                raise ConfigError(
                    f"{self.path} was built with {name}={getattr(built, name)!r}, not {getattr(asked, name)!r}; "
                    f"leave the option out, or {_ADVICE} with it"
                )
        return Options.parse(self.manifest.options | {name: given[name] for name in given if name not in _FIXED})

    def checkpoint(self, options: Options) -> Checkpoint:
        try:
            return _open_checkpoint(self.manifest.model, options)
        except ModelError as error:
            raise ModelError(
                f"{self.path} takes its weights from the `model` in its {MANIFEST}, but {error}"
            ) from error

    def read_plans(self) -> list[Prebuilt]:
        return [
            Prebuilt(str(self.path), self.manifest.toolchain, {key: self._read(rank, key) for key in plans})
            for rank, plans in enumerate(self.manifest.ranks)
        ]

    def _read(self, rank: int, key: str) -> bytes:
        path = _plan_path(self.path, rank, key)
        try:
            with path.open("rb") as file:
                data = file.read(min(path.stat().st_size, _MAX_PLAN_BYTES))
        except OSError as error:
            raise ModelError(f"cannot read the plan {path}: {error.strerror}; {_ADVICE}") from error
        found, expected = hashlib.sha256(data).hexdigest(), self.manifest.ranks[rank][key]
        if found != expected:
            raise ModelError(f"{path} is damaged: its SHA-256 is {found}, but the manifest has {expected}; {_ADVICE}")
        return data


def options_for(model: Model, tensor_parallel_size: int | None, given: dict[str, Any]) -> Options:
    """The options that are given, on top of those of an engine folder."""
    if tensor_parallel_size is not None:
        given = {"tensor_parallel_size": tensor_parallel_size, **given}
    folder = EngineFolder.find(model)
    return folder.options(given) if folder else Options.parse(given)


def open_model(model: Model, options: Options) -> tuple[Checkpoint, list[Prebuilt]]:
    """The checkpoint and, if `model` is an engine folder, each rank's plans."""
    if folder := EngineFolder.find(model):
        if options.tensor_parallel_size != (built := len(folder.manifest.ranks)):  # as mpirun may have decided
            raise ConfigError(f"{folder.path} was built for {built} ranks, not {options.tensor_parallel_size}")
        return folder.checkpoint(options), folder.read_plans()
    return _open_checkpoint(model, options), []


def _open_checkpoint(model: Model, options: Options) -> Checkpoint:
    dummy = options.load_format == "dummy"
    return Checkpoint.open(model, dummy, options.revision, options.hf_overrides, options.tokenizer)


def with_plans(executor_config: ExecutorConfig, prebuilt: list[Prebuilt]) -> ExecutorConfig:
    ranks = tuple(
        msgspec.structs.replace(executor_config.ranks[rank], prebuilt=plans) for rank, plans in enumerate(prebuilt)
    )
    return dataclasses.replace(executor_config, ranks=ranks or executor_config.ranks)


def write_folder(model: Model, given: dict[str, Any], output: Path) -> Manifest:
    """Plans are named by their content and the manifest comes last, so a build that stops spoils no earlier one."""
    from tp_workers.backends.tensorrt.ahead import needed_plans
    from tp_workers.backends.tensorrt.lowering import build_plan, toolchain

    if (engine := Options.parse(given).engine) not in ("auto", "tensorrt"):
        raise ConfigError(f"only the tensorrt engine has plans to build; the {engine} engine needs no such step")
    if source := EngineFolder.find(model):
        model, given = source.manifest.model, source.manifest.options | given
    options = Options.parse(given | {"engine": "tensorrt"})
    checkpoint, _ = open_model(model, options)
    ranks = make_executor_config(checkpoint, options, "cuda").ranks
    options = msgspec.structs.replace(options, dtype=ranks[0].shard.dtype)
    needed = [needed_plans(command) for command in ranks]
    recorded = {name: getattr(options, name) for name in (*_FIXED, *given)}
    if options.tokenizer and os.path.isdir(os.path.expanduser(options.tokenizer)):
        recorded["tokenizer"] = str(checkpoint.tokenizer_folder)
    reference = str(checkpoint.folder) if os.path.isdir(os.path.expanduser(model)) else str(model)
    manifest = Manifest(FORMAT_VERSION, reference, recorded, toolchain(), [{} for _ in ranks])
    try:
        _prepare_output(output)
        built: dict[str, bytes] = {}
        with progress_bar("Building", sum(map(len, needed)), options.progress) as advance:
            for rank, plans in enumerate(needed):
                for key, (segment, profile) in plans.items():
                    built[key] = built.get(key) or build_plan(segment, profile)
                    _write(_plan_path(output, rank, key), built[key])
                    manifest.ranks[rank][key] = hashlib.sha256(built[key]).hexdigest()
                    advance(1)
        _write(output / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        _remove_stale_plans(output, manifest)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or output}: {error.strerror}") from error
    return manifest


def _plan_path(folder: Path, rank: int, key: str) -> Path:
    return folder / f"rank{rank}" / f"{key}.engine"


def _prepare_output(output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    foreign = [path.name for path in output.iterdir() if not path.name.startswith(".") and not path.match("rank[0-9]*")]
    if foreign and MANIFEST not in foreign:
        raise ConfigError(f"{output} is not an engine folder and holds {min(foreign)}; give a new or empty folder")


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(data)
    partial.replace(path)


def _remove_stale_plans(output: Path, manifest: Manifest) -> None:
    kept = {_plan_path(output, rank, key) for rank, plans in enumerate(manifest.ranks) for key in plans}
    for path in set(output.glob(f"rank*/{'[0-9a-f]' * 32}.engine")) - kept:
        path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
