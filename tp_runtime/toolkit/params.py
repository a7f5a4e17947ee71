"""Which adapter each request of a batch uses, and which tokens are whose."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tp_plugins.errors import RequestError
from tp_runtime.toolkit import checks
from tp_runtime.toolkit.pool import Module, Pool
from tp_workers.protocol.toolkit_messages import Entry

Integers = Any  # a tensor, an array or nested lists
CONTEXT, GENERATION = 0, 1


@dataclass(frozen=True)
class LoraRuntimeParams:
    """The adapters of one layer call. The first two have an item for each module of the layer."""

    lora_ranks: Sequence[Integers]  # each [batch]
    lora_weights_pointers: Sequence[Integers]  # each [batch, 3]: A, B and the DoRA scale; or [batch, 2]
    host_request_types: Integers  # [batch]: 0 for context, 1 for generation
    host_context_lengths: Integers | None = None  # [batch], for packed input
    host_encoder_input_lengths: Integers | None = None  # [batch], in their place for cross-attention
    weight_index: int = 0


@dataclass(frozen=True)
class LoraParams:
    """The adapters of a whole network: for each layer, `<module>_lora_ranks` and `<module>_lora_weights_pointers`."""

    lora_ranks: Sequence[Mapping[str, Integers]]
    lora_weights_pointers: Sequence[Mapping[str, Integers]]
    host_request_types: Integers
    host_context_lengths: Integers | None = None
    host_encoder_input_lengths: Integers | None = None
    weight_index: int = 0

    def __post_init__(self) -> None:
        ranks = _modules(self.lora_ranks, "lora_ranks")
        if ranks != (pointers := _modules(self.lora_weights_pointers, "lora_weights_pointers")):
            raise RequestError(f"by layer, lora_ranks has the modules {ranks} but lora_weights_pointers has {pointers}")

    def get_runtime_params(self, layer: int, *modules: str) -> LoraRuntimeParams:
        """The parameters of a call whose modules are these. A module that the layer lacks here has no adapters."""
        checks.integer(layer, "the layer", 0, error=RequestError)
        if layer >= len(self.lora_ranks):
            raise RequestError(f"there is no layer {layer}: these LoraParams have {len(self.lora_ranks)}")
        batch = len(_integers(self.host_request_types, "host_request_types"))
        return LoraRuntimeParams(
            [self.lora_ranks[layer].get(f"{name}_lora_ranks", [0] * batch) for name in modules],
            [
                self.lora_weights_pointers[layer].get(f"{name}_lora_weights_pointers", [[0] * 3] * batch)
                for name in modules
            ],
            self.host_request_types,
            self.host_context_lengths,
            self.host_encoder_input_lengths,
            self.weight_index,
        )


@dataclass(frozen=True)
class Assignment:
    """Checked parameters: the tokens of each request that has any and, by module, those requests' entries."""

    counts: list[int]
    entries: list[list[Entry]]
    max_rank: int


def assign(
    params: LoraRuntimeParams, modules: Sequence[Module], rows: tuple[int, ...], cross_attention: bool, pool: Pool
) -> Assignment:
    """`rows` is (tokens,) for packed input and (batch, sequence) for padded. Modules with no `max_rank` only scale."""
    if not isinstance(params, LoraRuntimeParams):
        raise RequestError(f"expected LoraRuntimeParams, not {type(params).__name__}")
    counts = _counts(params, rows, cross_attention)
    index = checks.integer(params.weight_index, "weight_index", 0, error=RequestError)
    entries: list[list[Entry]] = []
    for number, (module, ranks, pointers) in enumerate(
        zip(modules, *(_items(getattr(params, name), name, len(modules), "module") for name in _BY_MODULE), strict=True)
    ):
        ranks = _integers(ranks, f"lora_ranks[{number}]", len(counts))
        triples = _items(pointers, f"lora_weights_pointers[{number}]", len(counts), "request")
        entries.append([])
        for request, (count, rank, triple) in enumerate(zip(counts, ranks, triples, strict=True)):
            where = f"request {request} in module {number}"
            if len(triple := _integers(triple, f"the pointers of {where}")) not in (2, 3):
                raise RequestError(f"{where} has {len(triple)} pointers, not those of A, B and perhaps the DoRA scale")
            entry = pool.entry(module, rank if module.max_rank else 0, triple, index, where)
            entries[-1] += [entry] if count else []
    return Assignment([count for count in counts if count], entries, max(module.max_rank for module in modules))


_BY_MODULE = ("lora_ranks", "lora_weights_pointers")


def _counts(params: LoraRuntimeParams, rows: tuple[int, ...], cross_attention: bool) -> list[int]:
    types = _integers(params.host_request_types, "host_request_types")
    if wrong := set(types) - {CONTEXT, GENERATION}:
        raise RequestError(f"host_request_types holds {min(wrong)}; a request is 0 (context) or 1 (generation)")
    if cross_attention and not math.prod(rows):
        return [0] * len(types)
    if len(rows) == 2:
        name, lengths = f"the padded length {rows[1]}", [rows[1]] * len(types)
        if rows[0] != len(types):
            raise RequestError(f"the padded input has {rows[0]} requests, but host_request_types has {len(types)}")
    else:
        name = "host_encoder_input_lengths" if cross_attention else "host_context_lengths"
        if getattr(params, name) is None and CONTEXT in types:
            raise RequestError(f"packed input with context requests needs {name}")
        lengths = types if getattr(params, name) is None else _integers(getattr(params, name), name, len(types))
        if min(lengths, default=0) < 0:
            raise RequestError(f"{name} holds the negative length {min(lengths)}")
    counts = [length if kind == CONTEXT else 1 for kind, length in zip(types, lengths, strict=True)]
    if sum(counts) != math.prod(rows):
        raise RequestError(
            f"the lengths do not add up: the input has {math.prod(rows)} tokens, but the requests have {sum(counts)} "
            f"({name} for a context request, and one for a generation request)"
        )
    return counts


def _items(value: Any, what: str, length: int | None = None, each: str = "request") -> list[Any]:
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise RequestError(f"{what} must be a list or a tensor, not {value!r:.40}")
    if length is not None and len(items) != length:
        raise RequestError(f"{what} has {len(items)} items, but needs {length}, one for each {each}")
    return list(items)


def _integers(value: Any, what: str, length: int | None = None) -> list[int]:
    try:
        return list(map(operator.index, _items(value, what, length)))
    except TypeError:
        raise RequestError(f"{what} must hold integers, not {value!r:.60}") from None


def _modules(layers: Any, name: str) -> list[list[str]]:
    """The modules that each layer names. A key of another form would otherwise pass for a module with no adapter."""
    for layer in _items(layers, name):
        if not isinstance(layer, Mapping) or not all(str(key).endswith(f"_{name}") for key in layer):
            raise RequestError(f"{name} needs a dict for each layer, with keys <module>_{name}, not {layer!r:.80}")
    return [sorted(key.removesuffix(f"_{name}") for key in layer) for layer in layers]
