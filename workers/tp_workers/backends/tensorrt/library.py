"""Which TensorRT is installed, and what it can do."""

from __future__ import annotations

import importlib.util
from collections import deque

import torch

from tp_plugins.errors import ConfigError, RankError

_FOUND = map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))
_NAME = next((spec.name for spec in _FOUND if spec and spec.origin), None)  # a bare folder of the name has no origin
if _NAME is None:
    raise ConfigError(
        "engine='tensorrt' needs TensorRT: pip install 'tp-runtime[tensorrt]' or 'tp-runtime[tensorrt-rtx]'"
    )
try:
    trt = importlib.import_module(_NAME)
except (ImportError, OSError) as error:
    raise ConfigError(f"{_NAME} is installed but does not import: {error}") from error

# TensorRT-RTX builds a plan for no card in particular, and compiles kernels for each shape where the plan runs.
JUST_IN_TIME = hasattr(trt, "DynamicShapesKernelSpecializationStrategy")
# Plans that compile just in time are given padding rows, which a plugin's batch would not describe.
PLUGIN_LAYERS = hasattr(trt.INetworkDefinition, "add_plugin_v3") and not JUST_IN_TIME

TYPES = {
    torch.float32: trt.DataType.FLOAT,
    torch.float16: trt.DataType.HALF,
    torch.bfloat16: trt.DataType.BF16,
    torch.float8_e4m3fn: trt.DataType.FP8,
    torch.int8: trt.DataType.INT8,
    torch.int32: trt.DataType.INT32,
    torch.int64: trt.DataType.INT64,
}


class _Log(trt.ILogger):  # type: ignore[name-defined]
    """TensorRT reports a failure by returning nothing, and logs the reason."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._errors: deque[str] = deque(maxlen=4)

    def log(self, severity: int, text: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self._errors.append(text)

    def failure(self, what: str) -> RankError:
        reasons = "; ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return RankError(f"{_NAME} {trt.__version__} could not {what}: {reasons}")


LOG = _Log()
