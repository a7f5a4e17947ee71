"""The device queries, streams and events around TensorRT, through cuda-python."""

from __future__ import annotations

from typing import Any

from tp_plugins.errors import ConfigError, RankError

try:
    from cuda.bindings import runtime
except ImportError as error:
    raise ConfigError(
        "engine='tensorrt' needs cuda-python: pip install 'tp-runtime[tensorrt]' or 'tp-runtime[tensorrt-rtx]'"
    ) from error


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda-python returns a status, then the call's results."""
    if result[0] != runtime.cudaError_t.cudaSuccess:
        raise RankError(f"a CUDA call failed with {result[0].name}")
    return result[-1]


def card() -> str:
    """The name and compute capability of this thread's GPU."""
    try:
        properties = _checked(runtime.cudaGetDeviceProperties(_checked(runtime.cudaGetDevice())))
    except (RankError, RuntimeError) as error:
        raise ConfigError(f"standard TensorRT builds plans on a GPU, and there is none here ({error})") from error
    return f"{properties.name.decode().rstrip(chr(0))} (sm_{properties.major}{properties.minor})"


def is_capturing(stream: int) -> bool:
    status = _checked(runtime.cudaStreamIsCapturing(stream))
    return status != runtime.cudaStreamCaptureStatus.cudaStreamCaptureStatusNone


class Branch:
    """A second stream. What is enqueued on it between `fork` and `join` becomes a parallel branch of a CUDA graph."""

    def __init__(self) -> None:
        self._stream = int(_checked(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)))
        self._event = _checked(runtime.cudaEventCreateWithFlags(runtime.cudaEventDisableTiming))
        self._trunk: int | None = None

    def fork(self, trunk: int) -> int:
        """Returns the stream, which now waits for all that the trunk holds."""
        self._order(trunk, self._stream)
        self._trunk = trunk
        return self._stream

    def join(self) -> None:
        """Have the trunk wait for the branch, unless it already does."""
        if self._trunk is not None:
            self._order(self._stream, self._trunk)
            self._trunk = None

    def _order(self, first: int, second: int) -> None:
        _checked(runtime.cudaEventRecord(self._event, first))
        _checked(runtime.cudaStreamWaitEvent(second, self._event, 0))
