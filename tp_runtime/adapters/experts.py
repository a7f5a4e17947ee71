"""Assigns the tensors of routed experts, in both of PEFT's forms: on fused parameters, and a module for each expert."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tp_plugins.errors import AdapterError
from tp_plugins.tensors import dtype_of
from tp_runtime.adapters.settings import MERGE, ModuleMatcher, Settings
from tp_runtime.checkpoints.formats.base import FLOATS
from tp_runtime.checkpoints.names import canonical
from tp_workers.ir.graph import AdapterTarget
from tp_workers.protocol.adapter_messages import ABSENT, ModuleSources, Role, Stored

_KEY = re.compile(
    r"""(?:base_model\.model\.)?(?P<module>.+?\.experts(?:\.(?P<expert>0|[1-9]\d{0,5})\.\w+)?)(?P<inner>\.base_layer)?\.
        (?: (?P<a>lora_A(?:\.[^.]+)?\.weight) | (?P<b>lora_B(?:\.[^.]+)?\.weight)
        | (?P<magnitude>lora_magnitude_vector(?:\.[^.]+)?(?:\.weight)?) )""",
    re.VERBOSE,
)
_NAMES: dict[Role, str] = {"a": "lora_A", "b": "lora_B", "magnitude": "lora_magnitude_vector"}
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # as PEFT nests them

Keys = dict[str, str]  # of one module, by role


class ExpertAssignment:
    def __init__(
        self, settings: Settings, matcher: ModuleMatcher, targets: Sequence[AdapterTarget], max_rank: int
    ) -> None:
        self._settings, self._matcher, self._targets, self._max_rank = settings, matcher, targets, max_rank
        self._numbers = {target.name: number for number, target in enumerate(targets) if target.experts}
        self._tensors: dict[str, Stored] = {}
        self._fused: dict[str, dict[bool, Keys]] = defaultdict(dict)  # by layer, and whether the wrapper is the inner
        self._separate: dict[int, dict[int, tuple[str, Keys]]] = defaultdict(dict)  # by target and expert

    def take(self, key: str, tensor: Stored) -> bool:
        """Whether the tensor belongs to routed experts."""
        if not self._numbers or ".experts." not in key or len(key) > 512:
            return False
        if not (match := _KEY.fullmatch(key)):
            raise AdapterError(
                f"the tensor {key} is not supported: routed experts take only LoRA's factors and DoRA's magnitudes, "
                f"and no lora_bias, saved bias or saved weight; {MERGE}"
            )
        name = canonical(match["module"])
        if match["expert"] is None:
            if f"{name}.down_proj" not in self._numbers:
                return False
            keys = self._fused[name].setdefault(bool(match["inner"]), {})
        else:
            (layer, _, projection), expert = name.rsplit(".", 2), int(match["expert"])
            number = self._numbers.get(f"{layer}.{projection}")
            if number is None or expert >= self._targets[number].experts or match["inner"]:
                return False
            _, keys = self._separate[number].setdefault(expert, (match["module"], {}))
        if tensor.dtype not in FLOATS:
            raise AdapterError(f"the tensor {key} is {tensor.dtype}, where floats were expected")
        if (other := keys.setdefault(str(match.lastgroup), key)) != key:
            raise AdapterError(f"the tensors {other} and {key} have the same place; are there two adapters?")
        self._tensors[key] = tensor
        return True

    def modules(self) -> dict[int, ModuleSources]:
        modules = {number: self._of_modules(number, experts) for number, experts in self._separate.items()}
        for layer in dict.fromkeys(name.rpartition(".")[0] for name in self._numbers):
            for number, sources in self._of_parameters(layer).items():
                if modules.setdefault(number, sources) is not sources:
                    raise AdapterError(f"{layer} has tensors for each expert and for all at once")
        return dict(sorted(modules.items()))

    def _of_modules(self, number: int, experts: Mapping[int, tuple[str, Keys]]) -> ModuleSources:
        target, matcher, dora = self._targets[number], self._matcher, self._settings.use_dora
        roles: list[Role] = ["a", "b", "magnitude"] if dora else ["a", "b"]
        if dora and len(experts) < target.experts:
            raise AdapterError(f"DoRA on only {len(experts)} of the {target.experts} {target.name} is not supported")
        offsets = {role: [ABSENT] * target.experts for role in roles}
        kinds: set[tuple[float, int, tuple[str, ...]]] = set()  # scale, rank and dtypes
        (outputs, inputs), found = target.shape, {}
        for expert, (module, keys) in experts.items():
            if not matcher.adapted(module, True):
                raise _unused(keys)
            rank = self._rank(module)
            shapes: dict[Role, tuple[int, ...]] = {"a": (rank, inputs), "b": (outputs, rank), "magnitude": (outputs,)}
            found = self._checked(module, keys, {role: shapes[role] for role in roles}, rank)
            for role, tensor in found.items():
                offsets[role][expert] = tensor.offset
            kinds.add((matcher.scale(module), rank, tuple(tensor.dtype for tensor in found.values())))
        if len(kinds) > 1:
            raise AdapterError(f"the experts in {target.name} differ in rank, alpha or dtype, which is not supported")
        stacked = {role: Stored(0, one.shape, one.dtype, tuple(offsets[role])) for role, one in found.items()}
        return ModuleSources(stacked, kinds.pop()[0])

    def _of_parameters(self, layer: str) -> dict[int, ModuleSources]:
        """A is [experts, rank, K] and B is [N, rank, experts], each flattened to a matrix."""
        matcher, wrappers, modules = self._matcher, dict(self._fused.get(layer, {})), {}
        for name in _PROJECTIONS:
            if matcher.is_target_parameter(f"{layer}.{name}_bias"):
                raise AdapterError(f"target_parameters has {name}_bias, but LoRA on a bias is not supported")
        names = [name for name in _PROJECTIONS if matcher.is_target_parameter(f"{layer}.{name}")]
        for name in names:
            parameter, numbers = f"{layer}.{name}", [self._numbers[f"{layer}.{part}"] for part in _PROJECTIONS[name]]
            target, rank, parts = self._targets[numbers[0]], self._rank(parameter), len(numbers)
            (outputs, inputs), count = target.shape, target.experts
            width, keys = rank * count, wrappers.pop(name != names[-1], {})
            a, b = self._checked(parameter, keys, {"a": (width, inputs), "b": (parts * outputs, width)}, rank).values()
            for part, number in enumerate(numbers):
                row, step = (part, parts) if target.interleaved else (part * outputs, 1)
                tensors: dict[Role, Stored] = {
                    "a": _view(a, (rank, inputs), (inputs, 1), range(0, width * inputs, rank * inputs)),
                    "b": _view(b, (outputs, rank), (step * width, count), range(row * width, row * width + count)),
                }
                modules[number] = ModuleSources(tensors, matcher.scale(parameter))
        for keys in wrappers.values():
            raise _unused(keys)
        return modules

    def _rank(self, name: str) -> int:
        if (rank := self._matcher.rank(name)) > self._max_rank:
            raise AdapterError(f"{name} has the rank {rank}, and max_lora_rank is {self._max_rank}")
        return rank

    def _checked(self, name: str, keys: Keys, shapes: Mapping[Role, tuple[int, ...]], rank: int) -> dict[Role, Stored]:
        if extra := {role: key for role, key in keys.items() if role not in shapes}:
            raise _unused(extra)
        for role, shape in shapes.items():
            if role not in keys:
                raise AdapterError(f"{name} lacks its {_NAMES[role]}")
            if (found := self._tensors[keys[role]].shape) != shape:
                raise AdapterError(
                    f"{keys[role]} has the shape {found}, but this model needs {shape} at the configured rank {rank}; "
                    "is the adapter for another model?"
                )
        return {role: self._tensors[keys[role]] for role in shapes}


def _view(whole: Stored, shape: tuple[int, int], strides: tuple[int, int], firsts: range) -> Stored:
    """`firsts` are the indices of each expert's first element."""
    itemsize = dtype_of(whole.dtype).itemsize
    return Stored(whole.offset, shape, whole.dtype, tuple(first * itemsize for first in firsts), strides)


def _unused(keys: Keys) -> AdapterError:
    return AdapterError(f"the tensor {min(keys.values())} would be left unused: the configuration gives it no part")
