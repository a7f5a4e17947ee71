"""Hugging Face checkpoints. The driver reads their metadata, and the ranks their tensors."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.checkpoints.files import find_folder, read_header, read_json
from tp_runtime.checkpoints.formats import declared_format, undeclared_format
from tp_runtime.checkpoints.formats.base import FLOATS, Format, Stored
from tp_runtime.checkpoints.pickles import read_pickle
from tp_workers.weights.sources import RandomTensor, Source

METADATA = ("*.json", "*.jinja", "tokenizer*", "merges.txt", "recipe.yaml")
_PICKLES = ("pytorch_model*.bin", "quant_model.pt", "model.pt", "scale.pt")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tensors: dict[str, Source] | None  # None for random weights
    format: Format | None = None  # None if it is not quantised

    @classmethod
    def open(cls, model: str | Path, dummy: bool = False) -> Checkpoint:
        """A folder or a hub id. The configuration is checked before any weights are downloaded."""
        folder = find_folder(model, METADATA, ModelError)
        config = ModelConfig.read(folder)
        declared = declared_format(folder, config.quantization_config)
        if dummy:
            return cls(folder, config, None, declared)
        for weights in (("model*.safetensors",), _PICKLES):
            folder = find_folder(model, (*METADATA, *weights), ModelError)
            if paths := _weight_files(folder):
                break
        else:
            raise ModelError(f"{folder} has no .safetensors weights; save the model with save_pretrained()")
        tensors: dict[str, Source] = {}
        for path in paths:
            tensors.update(read_header(path, ModelError) if path.suffix == ".safetensors" else read_pickle(path))
        return cls(folder, config, tensors, declared or undeclared_format(Stored(folder, tensors)))

    @property
    def changed_basis(self) -> bool:
        """Whether the weights may have been rotated or smoothed, so that the original model's adapters do not fit."""
        return self.format is not None and self.format.changed_basis

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        """A floating-point tensor that the model needs."""
        if self.tensors is None:
            mean, std = (1.0, 0.02) if name.endswith("norm.weight") else (0.0, 0.02)
            return RandomTensor(shape, self.config.dtype, name, mean, std)
        if name not in self.tensors:
            raise ModelError(f"{self.folder} has no tensor {name}")
        tensor = self.tensors[name]
        where = f"{name} in {getattr(tensor, 'path', self.folder)}"
        if tensor.shape != shape:
            raise ModelError(f"{where} has shape {tensor.shape}, but config.json implies {shape}")
        if tensor.dtype not in FLOATS:
            raise ModelError(f"{where} is {tensor.dtype}, where 16- or 32-bit floats were expected")
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    """A quantiser's output comes first, since it may have been saved into the original model's folder."""
    if (folder / "quant_model.pt").exists():
        return [folder / "quant_model.pt"]
    if (folder / "scale.pt").exists():
        return [folder / "model.pt", folder / "scale.pt"]
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            return [folder / name]
        if index.exists():
            names = read_json(index, ModelError).get("weight_map")
            if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
                raise ModelError(f"{index} has no weight_map from tensors to files")
            paths = [folder / name for name in sorted(set(names.values()))]
            if name.endswith(".safetensors") or any(path.exists() for path in paths):
                return paths
    if (folder / "model.pt").exists():
        raise ModelError(f"{folder} has DeepCompressor's model.pt, but not the scale.pt that belongs to it")
    return sorted(folder.glob("*.safetensors"))
