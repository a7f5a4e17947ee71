"""Recognises quantised checkpoints. A new format that config.json declares adds one line to `_DECLARED`."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.files import read_json
from tp_runtime.checkpoints.formats import compressed_tensors, fp8, mxfp4, w4a8, w4a16
from tp_runtime.checkpoints.formats.base import Format, Stored

_DECLARED: dict[str, Callable[[Path, dict[str, Any]], Format]] = {
    "awq": w4a16.Awq,
    "compressed-tensors": compressed_tensors.CompressedTensors,
    "fp8": fp8.PlainFp8,
    "gptq": w4a16.Gptq,
    "modelopt": fp8.ModelOpt,
    "mxfp4": mxfp4.Mxfp4,
    w4a8.METHOD: w4a8.OwnW4A8,
}
# Where tools that leave config.json alone put their settings.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def declared_format(folder: Path, config: dict[str, Any] | None) -> Format | None:
    """The format that `quantization_config` or a file beside config.json names."""
    method = None
    if config:
        older = "bitsandbytes" if config.get("load_in_4bit") or config.get("load_in_8bit") else None
        older = "modelopt" if "quant_algo" in config or "producer" in config else older
        method = str(config.get("quant_method") or older).lower().replace("_", "-")
    elif name := next((name for name in _SIDE_FILES if (folder / name).exists()), None):
        config = read_json(folder / name, ModelError)
        method = str(config.get("quant_method") or _SIDE_FILES[name]).lower()
    if method is None or config is None:
        return None
    if method not in _DECLARED:
        raise _refusal(folder, method if method == "bitsandbytes" else f"the unknown quant_method {method!r}")
    try:
        return _DECLARED[method](folder, config)
    except (msgspec.ValidationError, re.error) as error:
        raise ModelError(f"the {method} settings of {folder} are invalid: {error}") from error


def undeclared_format(stored: Stored) -> Format | None:
    """The format that the tensors' names show."""
    for name in stored.tensors:
        if name.endswith(".s1_scales"):
            return w4a8.OmniServe(stored)
        if name.endswith(".weight.scale.0"):
            return w4a8.DeepCompressor(stored)
        if name.endswith(".qzeros"):
            raise ModelError(
                f"{stored.folder} is quantised with AWQ or GPTQ (it has the tensor {name}), but neither config.json's "
                "quantization_config nor quantize_config.json or quant_config.json says how"
            )
    return None


def _refusal(folder: Path, method: str) -> ModelError:
    return ModelError(
        f"{folder} is quantised with {method}, which is not supported; "
        "start from the unquantised model with quantization set to fp8, w4a16, w4a8 or w4a8-g128"
    )
