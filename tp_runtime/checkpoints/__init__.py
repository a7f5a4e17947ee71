"""Hugging Face checkpoints. The driver reads their metadata, and the ranks their tensors."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.checkpoints.files import find_folder, read_header, read_json
from tp_workers.sources import FileTensor, RandomTensor, Source

_METADATA = ("*.json", "*.jinja", "tokenizer*", "merges.txt")
_FLOATS = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tensors: dict[str, FileTensor] | None  # None for random weights

    @classmethod
    def open(cls, model: str | Path, dummy: bool = False) -> Checkpoint:
        """A folder or a hub id. The configuration is checked before any weights are downloaded."""
        folder = find_folder(model, _METADATA, ModelError)
        config = ModelConfig.read(folder)
        if dummy:
            return cls(folder, config, None)
        folder = find_folder(model, (*_METADATA, "model*.safetensors"), ModelError)
        return cls(folder, config, _read_tensors(folder))

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        """A floating-point tensor that the model needs."""
        if self.tensors is None:
            mean, std = (1.0, 0.02) if name.endswith("norm.weight") else (0.0, 0.02)
            return RandomTensor(shape, self.config.dtype, name, mean, std)
        if name not in self.tensors:
            raise ModelError(f"{self.folder} has no tensor {name}")
        tensor = self.tensors[name]
        if tensor.shape != shape:
            raise ModelError(f"{name} in {tensor.path} has shape {tensor.shape}, but config.json implies {shape}")
        if tensor.dtype not in _FLOATS:
            raise ModelError(f"{name} in {tensor.path} is {tensor.dtype}, where 16- or 32-bit floats were expected")
        return tensor


def _read_tensors(folder: Path) -> dict[str, FileTensor]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        paths = [folder / "model.safetensors"]
    elif index.exists():
        names = read_json(index, ModelError).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
            raise ModelError(f"{index} has no weight_map from tensors to files")
        paths = [folder / name for name in sorted(set(names.values()))]
    else:
        paths = sorted(folder.glob("*.safetensors"))
    if not paths:
        raise ModelError(f"{folder} has no .safetensors weights; save the model with save_pretrained()")
    return {name: tensor for path in paths for name, tensor in read_header(path, ModelError).items()}
