"""Hugging Face checkpoints. The driver reads their metadata, and the ranks their tensors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.config import DTYPES, ModelConfig
from tp_runtime.checkpoints.files import find_folder, read_header, read_json
from tp_runtime.checkpoints.formats import declared_format, undeclared_format
from tp_runtime.checkpoints.formats.base import FLOATS, Format, Stored
from tp_runtime.checkpoints.formats.mxfp4 import Mxfp4
from tp_runtime.checkpoints.names import Naming
from tp_runtime.checkpoints.pickles import read_pickle
from tp_runtime.checkpoints.tensors import EMBEDDING, split_fused_experts, tie_weights, with_model_names
from tp_runtime.logger import log
from tp_workers.weights.sources import RandomTensor, Source

METADATA = ("*.json", "*.jinja", "tokenizer*", "merges.txt", "recipe.yaml")
_VOCABULARIES = ("tokenizer.json", "*.model", "tekken.json", "vocab.json")
_PICKLES = ("pytorch_model*.bin", "quant_model.pt", "model.pt", "scale.pt")
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    config: ModelConfig
    tensors: dict[str, Source] | None  # None for random weights
    format: Format | None = None  # None if it is not quantised
    declares_tied: bool = False  # what config.json says, which PEFT goes by even where the stored head differs
    naming: Naming = field(default_factory=Naming)  # in the files; `tensors` has canonical names

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        dummy: bool = False,
        revision: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        tokenizer: str | None = None,
    ) -> Checkpoint:
        """A folder or a hub id. The configuration is checked before any weights are downloaded."""
        folder = find_folder(model, METADATA, ModelError, revision, commit_of="config.json")
        if not (folder / "config.json").exists():
            _refuse_adapter(folder)
        config = ModelConfig.read(folder, hf_overrides)
        declared = declared_format(folder, config.quantization_config)
        if isinstance(declared, Mxfp4) and config.model_type != "gpt_oss":
            raise ModelError(f"{folder} is quantised with mxfp4, which is supported only for gpt_oss")
        declares_tied = config.tie_word_embeddings
        tokenizer_folder = folder if tokenizer is None or tokenizer == model else _find_tokenizer(tokenizer)
        if dummy:
            config = replace(config, dtype=config.dtype or "float32")
            return cls(folder, tokenizer_folder, config, None, declared, declares_tied)
        folder, stored = _read_tensors(model, revision, config.transformers_weights)
        tensors = with_model_names(folder, stored)
        if (folder / _ADAPTER_CONFIG).exists():
            log.warning(
                "%s also holds an adapter, which transformers would apply. Here it is applied only if you load this "
                "folder as an adapter too, and name it in requests", folder,
            )  # fmt: skip
        tied = declares_tied and tie_weights(tensors)
        stored_dtype = tensors[EMBEDDING].dtype if EMBEDDING in tensors else None
        dtype = config.dtype or (stored_dtype if stored_dtype in DTYPES else "float32")
        fused_experts = bool(config.num_experts) and split_fused_experts(tensors, config.num_experts)
        config = replace(config, tie_word_embeddings=tied, dtype=dtype, fused_experts=fused_experts)
        found = declared or undeclared_format(Stored(folder, tensors))
        return cls(folder, tokenizer_folder, config, tensors, found, declares_tied, Naming.of(stored))

    @property
    def changed_basis(self) -> bool:
        """Whether the weights may have been rotated or smoothed, so that the original model's adapters do not fit."""
        return self.format is not None and self.format.changed_basis

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        """A floating-point tensor that the model needs."""
        if self.tensors is None:
            return _random_tensor(self.config, name, shape)
        if name not in self.tensors:
            raise ModelError(f"{self.folder} has no tensor {name}")
        tensor = self.tensors[name]
        where = f"{name} in {getattr(tensor, 'path', self.folder)}"
        if tensor.shape != shape:
            raise ModelError(f"{where} has shape {tensor.shape}, but config.json implies {shape}")
        if tensor.dtype not in FLOATS:
            raise ModelError(f"{where} is {tensor.dtype}, where 16- or 32-bit floats were expected")
        if self.format and f"{name}_scale" in self.tensors:
            raise ModelError(f"{self.folder} has {name}_scale, but only the decoder's linear layers may be quantised")
        return tensor


def _random_tensor(config: ModelConfig, name: str, shape: tuple[int, ...]) -> RandomTensor:
    """Random attention makes hidden states alike, so that few experts are chosen, unless the embedding outweighs it."""
    is_norm = name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight"))
    mean = 1 - config.norm_offset if is_norm else float(name.endswith(("_scalar", "scale")))
    std = config.num_hidden_layers if config.num_experts and name == EMBEDDING else 0.02
    return RandomTensor(shape, config.dtype, name, mean, std)


def _find_tokenizer(name: str) -> Path:
    folder = find_folder(name, METADATA, ModelError, commit_of="tokenizer_config.json")
    if not any(path for pattern in _VOCABULARIES for path in folder.glob(pattern)):
        raise ModelError(f"tokenizer names {folder}, which holds no tokenizer")
    return folder


def _refuse_adapter(folder: Path) -> None:
    if (folder / _ADAPTER_CONFIG).exists():
        raise ModelError(f"{folder} is an adapter; start its base model and pass this folder to load_adapter")


def _read_tensors(
    model: str | os.PathLike[str], revision: str | None, named: str | None
) -> tuple[Path, dict[str, Source]]:
    """The folder, with its weights downloaded, and their places. `named` is config.json's `transformers_weights`."""
    for patterns in (("*.safetensors" if named else "model*.safetensors",), _PICKLES):
        folder = find_folder(model, (*METADATA, *patterns), ModelError, revision, commit_of="config.json")
        if paths := _weight_files(folder, named):
            break
    else:
        _refuse_adapter(folder)  # some trainers save the base's config.json with an adapter
        raise ModelError(f"{folder} has no .safetensors weights; save the model with save_pretrained()")
    tensors: dict[str, Source] = {}
    for path in paths:
        tensors.update(read_header(path, ModelError) if path.suffix == ".safetensors" else read_pickle(path))
    return folder, tensors


def _weight_files(folder: Path, named: str | None) -> list[Path]:
    """A quantiser's output comes first, since it may have been saved into the original model's folder."""
    if (folder / "quant_model.pt").exists():
        return [folder / "quant_model.pt"]
    if (folder / "scale.pt").exists():
        return [folder / "model.pt", folder / "scale.pt"]
    if named:
        if Path(named).is_absolute() or ".." in Path(named).parts:
            raise ModelError(f"transformers_weights is {named!r:.80}, which is not a file inside {folder}")
        return _shards(folder, folder / named) if named.endswith(".index.json") else [folder / named]
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            paths = _shards(folder, index)
            if name.endswith(".safetensors") or any(path.exists() for path in paths):
                return paths
    if (folder / "model.pt").exists():
        raise ModelError(f"{folder} has DeepCompressor's model.pt, but not the scale.pt that belongs to it")
    return sorted(set(folder.glob("*.safetensors")) - {folder / _ADAPTER_WEIGHTS})


def _shards(folder: Path, index: Path) -> list[Path]:
    names = read_json(index, ModelError).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ModelError(f"{index} has no weight_map from tensors to files")
    return [folder / name for name in sorted(set(names.values()))]
