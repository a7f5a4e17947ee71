"""At start, a GPU rank compares the kernels that it chose with their references, on its own card and weights.

A library can be wrong on one card alone, and nothing else would show it. The check looks for wrong results, not for
lost precision. Each plugin and its reference get the same inputs, so errors do not add up over the layers.
"""

from __future__ import annotations

import functools
import itertools
import logging
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tp_plugins.adapter_table import GENERAL, GENERAL_BLOCK, RANK_ALIGNMENT, USUAL_RANK, ModuleWeights
from tp_plugins.batch import BLOCK_SIZE, ForwardBatch, Sequences
from tp_plugins.cache import blocks_per_sequence, make_block_tables
from tp_plugins.contract import Plugin, Tensors
from tp_plugins.dora import Dora
from tp_plugins.epilogue import Epilogue
from tp_plugins.errors import ConfigError
from tp_plugins.gemm import Gemm
from tp_plugins.gemm.gated import GatedGemm
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.lora import Lora
from tp_plugins.metadata import Capacity, MetadataBuilder
from tp_plugins.moe import FusedMoe
from tp_plugins.qserve_gemm.adapted import AdaptedQServeGemm
from tp_plugins.sampling import TopKTopPSample
from tp_plugins.tensors import dtype_of
from tp_plugins.w4a16_gemm.adapted import AdaptedW4A16Gemm
from tp_workers.backends import Program
from tp_workers.backends.overlap import Apply
from tp_workers.ir.graph import cache_value
from tp_workers.protocol.messages import LoadModel
from tp_workers.runner.cache_pool import CachePool
from tp_workers.runner.lm_head import LMHead

TOLERANCE = 0.05  # of a row's norm; bfloat16 and FP8's fast accumulation explain about a fifth of that
# Between them and the largest graph, these sizes take every route of every GEMM and both kinds of epilogue.
_DECODE_TOKENS, _MIXED_TOKENS = (1, 4, 64), (256,)
_SEQUENCES, _BLOCKS_EACH = 4, 4
_LOGITS_ROWS = 4
_WEIGHT_ROWS = 4096  # widened to float32 at a time
_FEW_SMS = 4  # whose waves a small batch fills, as the largest steps do those of the whole card
# These differ by rank limit.
_ADAPTER_KERNELS = Epilogue | GatedGemm | AdaptedQServeGemm | AdaptedW4A16Gemm | Lora | Dora | FusedMoe


class Comparison(NamedTuple):
    error: float
    plugin: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.plugin} is off by {self.error:.1%} on {self.tokens} tokens"


class KernelCheck:
    """Borrows adapter slot 1 and the names of the KV cache, so it must run before the rank serves.

    Every rank runs the same batches to their end whatever it finds, which keeps the collectives in step.
    """

    def __init__(self, config: LoadModel, stored: dict[str, Tensor], metadata_builder: MetadataBuilder) -> None:
        self._config, self._stored, self._metadata_builder = config, stored, metadata_builder
        self._table, self._dtype = metadata_builder.adapters, dtype_of(config.shard.dtype)
        self._device = self._table.entries.device
        self._generator = torch.Generator(self._device).manual_seed(0)
        self._cache_of: dict[int, int] = {}  # by the id of a tensor, its cache's number
        self._seen: set[object] = set()
        self.comparisons: list[Comparison] = []

    def run(
        self, body: Program, unadapted: Program | None, capacities: Sequence[Capacity], lm_head: LMHead,
        partial_argmax: PartialArgmax,
    ) -> None:  # fmt: skip
        """Raises `ConfigError` if a kernel differs. `capacities` are those whose kernels have been compiled."""
        start, kv_cache = time.perf_counter(), {name: self._stored[name] for name in self._config.shard.cache_tensors()}
        self._stored.update(self._random_caches())
        hidden, chosen = self._randn(_LOGITS_ROWS, self._config.shard.hidden_size), _choose(capacities)
        try:
            for rank_limit in self._table.possible_rank_limits:
                self._table.assign(1, self._adapter(rank_limit))
                for capacity in chosen if rank_limit == USUAL_RANK else chosen[::-2]:
                    batch = self._batch(capacity, adapter_slot=1)
                    body(batch, batch.tokens, observer=self._observe)
                lm_head.adapted(lm_head.batch([0, 1] * (_LOGITS_ROWS // 2)), hidden, observer=self._observe)
            if unadapted:
                batch = self._batch(chosen[-1], adapter_slot=0)
                unadapted(batch, batch.tokens, observer=self._observe)
            batch = lm_head.batch([0] * _LOGITS_ROWS)
            logits, *_ = lm_head.plain(batch, hidden, observer=self._observe)
            self._check_greedy(batch, partial_argmax, self._randn(*logits.shape))
            self._check_sampling(batch)
        finally:
            self._table.assign(1, {})
            self._stored.update(kv_cache)
        self._report(time.perf_counter() - start)

    def _observe(self, apply: Apply, plugin: Plugin, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        """Run a plugin, and compare it with its reference unless an earlier layer had the same kernels."""
        tokens, rank_limit = len(batch.sequences.tokens), isinstance(plugin, _ADAPTER_KERNELS) and batch.rank_limit
        key = _name(plugin), rank_limit, len(batch.prefills), *((x.shape, x.dtype) for x in inputs.values())
        if key in self._seen or not tokens:
            return apply(plugin, batch, inputs)
        if isinstance(plugin, GatedGemm) and not batch.decoding:
            batch = replace(batch, launcher=replace(batch.launcher, multiprocessors=_FEW_SMS))
        caches = {role: x.clone() for role, x in inputs.items() if id(x) in self._cache_of}
        results = apply(plugin, batch, inputs)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # a TensorRT plan may be running on another stream
        expected = _reference(plugin, batch, {**inputs, **caches})
        if len(expected) > 2 and expected[-3].dtype == torch.int8:
            # Codes that round the other way change a token's sum by as much as its size, so use the kernel's own.
            codes, scales = results[len(expected) - 3 : len(expected) - 1]
            expected = *expected[:-1], codes.sum(1) * scales[:, 0]
        pairs = [(ours[:tokens], theirs[:tokens]) for ours, theirs in zip(results, expected, strict=False)]
        for role, cache in caches.items():
            own = batch.for_cache(self._cache_of[id(inputs[role])])
            pairs.append((_written(inputs[role], own), _written(cache, own)))
        # Where float16 has overflowed on these made-up tokens, a later layer or batch has to stand in.
        if all(theirs.float().isfinite().all() for _, theirs in pairs):
            self._seen.add(key)
            self._record(plugin, pairs)
        return results

    def _check_greedy(self, batch: ForwardBatch, partial_argmax: PartialArgmax, logits: Tensor) -> None:
        inputs = {"logits": logits}
        (ours,), (theirs,) = partial_argmax.run(batch, inputs), partial_argmax.reference(batch, inputs)
        ids = ours[..., 1].long(), theirs[..., 1].long()
        self._record(partial_argmax, [(ours[..., 0], theirs[..., 0]), ids, (ours[..., 2], theirs[..., 2])])
        self._compare(ArgmaxReduce(), batch, summaries=theirs.repeat(len(self._config.vocabulary), 1, 1, 1))

    def _check_sampling(self, batch: ForwardBatch) -> None:
        """Four tokens hold all the mass, and no noise lies near a boundary between them, so the ids must be equal."""
        width = self._config.vocabulary[-1].stop
        logits = self._randn(_LOGITS_ROWS, width, dtype=torch.float32)
        for index, weight in enumerate((0.4, 0.3, 0.2, 0.1)):
            logits[:, index * (width - 1) // 3] = 40 + torch.tensor(weight).log().item()
        rows = [
            (1, width, 1, 0.8, 0, 0),
            (1, 2, 1, 0.8, 0, 0),
            (1, width, 0.5, 0.5, 0, 1),
            (0.25, width, 1, 0.6, 0.1, 1),
        ]
        settings = torch.tensor(rows, dtype=torch.float64, device=self._device)
        bitmasks = torch.full((2, -(-width // 32)), -1, dtype=torch.int32, device=self._device)
        bitmasks[1, 0] = -2  # without the likeliest token
        self._compare(TopKTopPSample(), batch, logits=logits, settings=settings)
        self._compare(TopKTopPSample(), batch, logits=logits, settings=settings, bitmasks=bitmasks)

    def _compare(self, plugin: Plugin, batch: ForwardBatch, **inputs: Tensor) -> None:
        self._record(plugin, list(zip(plugin.run(batch, inputs), plugin.reference(batch, inputs), strict=True)))

    def _record(self, plugin: Plugin, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        error = max(relative_error(ours, theirs) for ours, theirs in pairs)
        self.comparisons.append(Comparison(error, _name(plugin), len(pairs[0][1])))

    def _report(self, seconds: float) -> None:
        worst = max(self.comparisons)
        logging.getLogger("tp_runtime").debug("%d kernel checks took %.2f s: %s", len(self.comparisons), seconds, worst)
        # In rising order, so that each plugin's largest error is what stays.
        wrong = {found.plugin: found for found in sorted(self.comparisons) if found.error > TOLERANCE}
        if wrong:
            import triton

            card = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "the CPU"
            raise ConfigError(
                f"kernels give wrong results on {card}, with torch {torch.__version__} and Triton "
                f"{triton.__version__}: {'; '.join(map(str, wrong.values()))} (the limit is "
                f"{TOLERANCE:.0%}). Try another dtype, quantization, fp8_route or engine, which take other kernels, "
                "or other versions of torch and Triton"
            )

    def _adapter(self, rank_limit: int) -> dict[int, ModuleWeights]:
        """A DoRA about as strong as the base weights. Layers share its tensors."""
        shard, general = self._config.shard, rank_limit == GENERAL
        rank = min(self._table.max_rank, GENERAL_BLOCK + RANK_ALIGNMENT) if general else rank_limit

        @functools.cache
        def weights(projection: str, outputs: int, inputs: int, shifted: bool, *experts: int) -> ModuleWeights:
            return ModuleWeights(
                a=self._randn(*experts, rank, inputs) * shard.hidden_size**-0.5,
                b=self._randn(*experts, outputs, rank) * rank**-0.5,
                scale=0.5,
                gain=1 + 0.25 * self._randn(*experts, outputs, dtype=torch.float32),
                shift=0.02 * self._randn(outputs, dtype=torch.float32) if shifted else None,
            )

        modules = {}
        for module, target in enumerate(shard.targets):
            rows, columns = len(target.rows), len(target.columns) if target.columns else target.shape[-1]
            if target.kind == "linear":
                modules[module] = weights(target.name.rpartition(".")[2], rows, columns, general)
            elif target.kind == "experts":
                modules[module] = weights(target.name.rpartition(".")[2], rows, columns, False, target.experts)
            elif target.kind == "embedding":
                modules[module] = weights(target.name, columns, rows, False)
        return modules

    def _batch(self, capacity: Capacity, adapter_slot: int) -> ForwardBatch:
        """A few sequences whose contexts span KV blocks. The last is the base model's, and padding rows follow."""
        limits, vocabulary = self._config.limits, self._config.vocabulary[-1].stop
        positions = [len(tensor) for name, tensor in self._stored.items() if name.endswith(":angles")]
        longest = min(min(_BLOCKS_EACH, limits.blocks_each) * BLOCK_SIZE, *positions)
        count = min(_SEQUENCES, limits.sequences, max(1, capacity.tokens - 1))
        prompt = max(1, min(capacity.tokens // count, longest * 3 // 4)) if capacity.prefills else 1
        query_lens = [prompt, 1, 1, prompt][:count]
        num_computed = [(longest - tokens) // (1 + index) for index, tokens in enumerate(query_lens)]
        adapter_slots = [adapter_slot] * max(1, count - 1) + [0]
        block_tables = make_block_tables(limits.groups, num_computed, query_lens, _BLOCKS_EACH)
        tokens = [(1 + row) * 7919 * 7919 % vocabulary for row in range(sum(query_lens))]  # a prime scatters them
        sequences = Sequences(tokens, query_lens, num_computed, adapter_slots[:count], block_tables)
        return self._metadata_builder.build(sequences, capacity)

    def _random_caches(self) -> dict[str, Tensor]:
        """Groups overlap in the pool, so each is filled only at the blocks that `_batch` gives it."""
        shard, groups = self._config.shard, self._config.limits.groups
        pool = CachePool(shard, groups, _SEQUENCES * blocks_per_sequence(groups, _BLOCKS_EACH), self._device)
        tables = make_block_tables(groups, [0] * _SEQUENCES, [_BLOCKS_EACH * BLOCK_SIZE] * _SEQUENCES, _BLOCKS_EACH)
        names = list(shard.caches)
        for number, group in enumerate(groups):
            for layer, spec in itertools.product(group.layers, group.spec.tensors):
                tensor = pool.tensors[cache_value(names[layer], spec.role)]
                self._cache_of[id(tensor)] = layer
                if layer in group.layers[: group.layers_per_block]:  # the others lie over these
                    for table in tables[number * _SEQUENCES :][:_SEQUENCES]:
                        tensor[table[0] : table[-1] + 1] = self._randn(len(table), *spec.shape, dtype=tensor.dtype)
        return pool.tensors

    def _randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device).to(dtype or self._dtype)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest norm of a row's error, over that row's norm or the mean row's. For token ids, the share that differ.

    One step of the result's type is forgiven, since for FP8 that can be an eighth of an outlier that rules its row.
    """
    dtype = expected.dtype
    if dtype in (torch.int32, torch.int64):
        return (actual != expected).float().mean().item()
    actual = actual.float().sum(1) if actual.dim() > expected.dim() else actual.float()  # split-K's partial sums
    actual, expected = actual.reshape(len(actual), -1), expected.float().reshape(len(actual), -1)
    step = 1 if dtype == torch.int8 else torch.finfo(dtype).eps * expected.abs().clamp(min=torch.finfo(dtype).tiny)
    errors, norms = ((actual - expected).abs() - step).clamp(min=0).norm(dim=1), expected.norm(dim=1)
    worst = (errors / norms.maximum(norms.mean()).clamp(min=1e-30)).max()
    return worst.item() if worst.isfinite() else float("inf")


def _choose(capacities: Iterable[Capacity]) -> list[Capacity]:
    """The graphs that batches of our sizes would take, and last the largest."""
    rising = sorted(capacities, key=lambda capacity: (capacity.prefills > 0, capacity.tokens))
    chosen = []
    for mixed, sizes in ((False, _DECODE_TOKENS), (True, _MIXED_TOKENS)):
        kind = [capacity for capacity in rising if (capacity.prefills > 0) == mixed]
        chosen += [next((capacity for capacity in kind if capacity.tokens >= size), kind[-1]) for size in sizes if kind]
    return list(dict.fromkeys([*chosen, rising[-1]]))


def _name(plugin: Plugin) -> str:
    """Without the places of its adapters, its cache and its columns, which are all that differs between layers."""
    return re.sub(r"(, )?\b(\w*module|cache|column)=\d+", "", str(plugin)).replace("(, ", "(")


def _reference(plugin: Plugin, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
    if isinstance(plugin, Gemm):  # in the model's type, the reference would be the very cuBLAS call under test
        x = inputs["x"]
        return (
            torch.cat([x.float() @ rows.float().T for rows in inputs["weight"].split(_WEIGHT_ROWS)], 1).to(x.dtype),
        )
    if isinstance(plugin, GatedGemm):
        return plugin.then.reference(batch, {**inputs, "y": _reference(plugin.gemm, batch, inputs)[0]})
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN's attention would compile for each shape
        return plugin.reference(batch, inputs)


def _written(cache: Tensor, batch: ForwardBatch) -> Tensor:
    """[tokens, kv_heads, head_dim] at this batch's slots of the KV cache, or the states that it leaves."""
    if len(batch.states):
        return cache[[span.target for span in batch.spans()]]
    slots = batch.slot_mapping[: len(batch.sequences.tokens)].long()
    return cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE]
