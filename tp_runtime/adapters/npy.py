"""TensorRT-LLM's adapters: two .npy files, with a row for each layer and module."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tp_plugins.errors import AdapterError
from tp_runtime.adapters.peft import BaseModel
from tp_workers.protocol.adapter_messages import Role

CONFIG, WEIGHTS = "model.lora_config.npy", "model.lora_weights.npy"

_Q, _K, _V, _O = (f"self_attn.{letter}_proj" for letter in "qkvo")
_GATE, _UP, _DOWN = (f"mlp.{word}_proj" for word in ("gate", "up", "down"))
# By module id, what a row may be: modules that share its A, in the order of their B. The stand-alone converter writes
# a fused gate and up under the gate's id.
_LAYOUTS: dict[int, list[tuple[str, ...]]] = {
    0: [(_Q, _K, _V)], 1: [(_Q,)], 2: [(_K,)], 3: [(_V,)], 4: [(_O,)], 5: [(_GATE,), (_UP, _GATE)], 6: [(_DOWN,)],
    7: [(_UP,)], 18: [(_UP, _GATE)],
}  # fmt: skip


def read_npy(folder: Path, model: BaseModel) -> dict[int, dict[Role, Tensor]]:
    """Each module's tensors. B is already scaled, and DoRA's magnitude already divided by its norm."""
    config, weights = _array(folder / CONFIG), _array(folder / WEIGHTS)
    if config.dtype.kind not in "iu" or config.shape[1] not in (3, 4):
        raise AdapterError(f"{CONFIG} must hold 3 or 4 integers a row, not {config.shape[1]} of {config.dtype}")
    if len(config) != len(weights):
        raise AdapterError(f"{CONFIG} has {len(config)} rows, and {WEIGHTS} has {len(weights)}")
    if weights.dtype.str[1:] not in ("V2", "f2", "f4") or weights.dtype.str[0] == ">":
        raise AdapterError(f"{WEIGHTS} is {weights.dtype}, where float32, float16 or raw bfloat16 was expected")
    numbers = {target.name: number for number, target in enumerate(model.targets)}
    modules: dict[int, dict[Role, Tensor]] = {}
    for settings, values in zip(config, weights, strict=True):
        module, layer, rank, dora = [*settings.tolist(), 0][:4]
        names = [[f"model.layers.{layer}.{name}" for name in layout] for layout in _LAYOUTS.get(module, ())]
        if not names or not numbers.keys() >= set(names[-1]):
            raise AdapterError(f"{CONFIG} names the module id {module} in layer {layer}, which this model lacks")
        if not 1 <= rank <= model.max_rank:
            raise AdapterError(f"{CONFIG} has the rank {rank}, and max_lora_rank is {model.max_rank}")
        layouts = [[numbers[name] for name in layout] for layout in names]
        for number, tensors in _split_row(_tensor(values), layouts, rank, bool(dora), model):
            if modules.setdefault(number, tensors) is not tensors:
                raise AdapterError(f"{CONFIG} has two rows for {model.targets[number].name}")
    return modules


def _array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise AdapterError(f"{path.name} is missing, cut short or not a .npy file: {error}") from error
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim != 2 or not array.size:
        raise AdapterError(f"{path.name} has the shape {array.shape}, where (1, rows, values) was expected")
    return np.ascontiguousarray(array)


def _tensor(values: np.ndarray) -> Tensor:
    if values.dtype.kind == "V":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def _split_row(
    row: Tensor, layouts: Sequence[Sequence[int]], rank: int, dora: bool, model: BaseModel
) -> Iterator[tuple[int, dict[Role, Tensor]]]:
    """The file stores no shapes. A layout fits if the row is long enough and holds only padding after it."""
    for numbers in layouts:
        widths, in_features = [model.targets[number].shape[0] for number in numbers], model.targets[numbers[0]].shape[1]
        shapes = [(rank, in_features), *((width, rank) for width in widths), *((width,) for width in widths if dora)]
        sizes = list(map(math.prod, shapes))
        if sum(sizes) <= len(row) and not row[sum(sizes) :].any():
            a, *rest = (part.view(shape) for part, shape in zip(row[: sum(sizes)].split(sizes), shapes, strict=True))
            for index, number in enumerate(numbers):
                tensors: dict[Role, Tensor] = {"a": a, "b": rest[index]}
                if dora:
                    tensors["gain"] = rest[len(numbers) + index]
                yield number, tensors
            return
    name = model.targets[layouts[0][0]].name
    raise AdapterError(
        f"the row for {name} in {WEIGHTS} does not fit its shape at rank {rank}; is it for another model?"
    )
