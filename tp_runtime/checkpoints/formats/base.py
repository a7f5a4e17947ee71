"""What every quantised format provides, and the checked look-up of tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tp_plugins.errors import ModelError
from tp_plugins.quantize import GROUP
from tp_workers.weights.matrices.fp8 import Fp8Matrix
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.matrices.w4a8 import Unrounded
from tp_workers.weights.matrices.w4a8_files import AnyW4A8Matrix
from tp_workers.weights.matrices.w4a16 import AnyW4A16Matrix, RoundedToNearest
from tp_workers.weights.sources import Source

FLOATS = ("float64", "float32", "float16", "bfloat16")
Matrix = Fp8Matrix | AnyW4A8Matrix | AnyW4A16Matrix
Shape = tuple[int, int]
# How each value of the option `quantization` quantises floats.
AT_LOAD: dict[str, Callable[[Named, Shape], Matrix]] = {
    "fp8": lambda weight, shape: Fp8Matrix(weight),
    "w4a8": lambda weight, shape: Unrounded(shape, False, weight),
    "w4a8-g128": lambda weight, shape: Unrounded(shape, True, weight),
    "w4a16": lambda weight, shape: RoundedToNearest(shape, GROUP, weight),
}


@dataclass(frozen=True)
class Stored:
    """A checkpoint's tensors."""

    folder: Path
    tensors: Mapping[str, Source]

    def first(self, module: str, *suffixes: str) -> str | None:
        return next((name for suffix in suffixes if (name := f"{module}.{suffix}") in self.tensors), None)

    def get(self, name: str, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str] = FLOATS) -> Named:
        """The tensor, which must have one of the shapes, but for axes of length 1."""
        if name not in self.tensors:
            raise ModelError(f"{self.folder} has no tensor {name}")
        tensor = self.tensors[name]
        if squeezed(tensor.shape) not in map(squeezed, shapes):
            expected = " or ".join(map(str, shapes))
            raise ModelError(f"{name} in {self.folder} has shape {tensor.shape}, where {expected} was expected")
        if tensor.dtype not in dtypes:
            raise ModelError(f"{name} in {self.folder} is {tensor.dtype}, where {' or '.join(dtypes)} was expected")
        return Named(name, tensor)

    def refuse(self, module: str, suffixes: Sequence[str]) -> None:
        if name := self.first(module, *suffixes):
            raise ModelError(f"{name} in {self.folder} belongs to a quantisation scheme that is not supported")


def unsupported(name: str, folder: Path, scheme: str) -> ModelError:
    return ModelError(f"{name} in {folder} uses {scheme}, which is not supported")


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


class Format:
    """A way to store quantised linear layers."""

    quantization: str  # the nearest value of that option
    changed_basis = False  # whether the weights may have been rotated or smoothed

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> Matrix | None:
        """The module's weight, or None if it was left unquantised. `layout` is the option `w4a8_layout`."""
        raise NotImplementedError

    def dummy_matrix(self, module: str, weight: Named, shape: Shape) -> Matrix | None:
        """Random floats, quantised so that they run as fast as the module's stored weight would."""
        return AT_LOAD[self.quantization](weight, shape)
