"""Assigns each tensor that PEFT saved to a module of the model, from names and shapes alone."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from tp_plugins.errors import AdapterError
from tp_runtime.adapters.experts import ExpertAssignment
from tp_runtime.adapters.settings import MERGE, ModuleMatcher, Settings
from tp_runtime.checkpoints.names import canonical
from tp_runtime.logger import log
from tp_workers.ir.graph import AdapterTarget
from tp_workers.protocol.adapter_messages import Contents, ModuleSources, Role, Stored

# A state dict taken straight from a model has the adapter's name ("default") in its keys, and a saved one has not.
_KEY = re.compile(
    r"""(?:base_model\.model\.)?(?P<module>.+?)\.(?:
        (?P<a>lora_A(?:\.[^.]+)?\.weight) | (?P<b>lora_B(?:\.[^.]+)?\.weight) | (?P<lora_bias>lora_B(?:\.[^.]+)?\.bias)
        | (?P<embedding_a>lora_embedding_A(?:\.[^.]+)?) | (?P<embedding_b>lora_embedding_B(?:\.[^.]+)?)
        | (?P<magnitude>lora_magnitude_vector(?:\.[^.]+)?(?:\.weight)? | weight_m_wdecomp\.weight)
        | (?P<token_rows>(?:base_layer\.)?token_adapter\.trainable_tokens_delta(?:\.[^.]+)?)
        | (?P<wrapped_weight>(?:(?:base_layer|token_adapter|original_module)\.)+weight)
        | (?P<trained_weight>modules_to_save(?:\.[^.]+)?\.weight)
        | (?P<wrapped_bias>base_layer\.bias) | (?P<weight>weight) | (?P<bias>bias)
    )""",
    re.VERBOSE,
)
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_BUFFERS = (".rotary_emb.inv_freq",)  # in older state dicts; PEFT loads nothing from them
_MIN_VOCAB, _MAX_VOCAB = 0.98, 2.0  # of the model's; resizing to the tokenizer's length drops a little padding


@dataclass(frozen=True)
class BaseModel:
    """What an adapter must fit."""

    targets: tuple[AdapterTarget, ...]  # of the last rank; the embedding is the first and the head the last
    biased: frozenset[int]
    tied: bool  # whether the embedding and the head are one tensor
    declares_tied: bool  # what config.json says, by which PEFT ties an adapter's own tensors
    max_rank: int

    @property
    def head(self) -> int:
        return len(self.targets) - 1


def match_tensors(settings: Settings, tensors: Mapping[str, Stored], model: BaseModel) -> Contents:
    if not tensors:
        raise AdapterError("it has no tensors")
    return _Assignment(settings, tensors, model).contents()


class _Assignment:
    """Each step takes the tensors that it understands out of `_unassigned`. None may be left."""

    def __init__(self, settings: Settings, tensors: Mapping[str, Stored], model: BaseModel) -> None:
        self._settings, self._tensors, self._model, self._targets = settings, tensors, model, model.targets
        self._matcher = ModuleMatcher(settings, tensors)
        self._assigned: dict[int, dict[Role, Stored]] = defaultdict(dict)
        self._token_ids: dict[int, list[int]] = {}
        self._unassigned: dict[int, dict[str, str]] = defaultdict(dict)
        # A fused module is several targets of one name. The last stands for them all, until `contents` copies it.
        numbers = self._numbers = {
            target.name: number for number, target in enumerate(model.targets) if not target.experts
        }
        self._experts = ExpertAssignment(settings, self._matcher, model.targets, model.max_rank)
        self._modules = {number: model.targets[number] for number in numbers.values()}
        self._by_id = [*(number for number, target in self._modules.items() if target.kind == "embedding"), model.head]
        for key, tensor in tensors.items():
            if key.endswith(_BUFFERS):
                continue
            if 0 in tensor.shape:
                raise AdapterError(
                    f"the tensor {key:.200} is empty, as when a trainer saves under ZeRO-3 or FSDP without gathering "
                    "the shards; save it again from the full state dict"
                )
            if self._experts.take(key, tensor):
                continue
            match = _KEY.fullmatch(key) if len(key) <= 512 else None
            if not match or (number := numbers.get(canonical(match["module"]))) is None:
                raise AdapterError(f"the tensor {key:.200} fits no module of this model that an adapter may change")
            if tensor.dtype not in _FLOATS:
                raise AdapterError(f"the tensor {key} is {tensor.dtype}, where floats were expected")
            if (other := self._unassigned[number].setdefault(str(match.lastgroup), key)) != key:
                raise AdapterError(f"the tensors {other} and {key} have the same place; are there two adapters?")
        self._keys = {id(tensor): key for key, tensor in tensors.items()}

    def contents(self) -> Contents:
        self._assign_factors()
        self._assign_biases()
        self._assign_weights()
        self._assign_tokens()
        for key in (key for parts in self._unassigned.values() for key in parts.values()):
            raise AdapterError(f"the tensor {key} would be left unused: the configuration gives it no part")
        vocabulary = self._vocabulary()
        for number, tensors in self._assigned.items():
            self._check_shapes(number, tensors, vocabulary)
        sources = {
            number: ModuleSources(
                tensors,
                self._matcher.scale(self._adapted_name(number)) if "a" in tensors else 1.0,
                tuple(self._token_ids.get(number, ())),
            )
            for number, tensors in self._assigned.items()
        }
        owners = (self._numbers.get(target.name) for target in self._targets)
        modules = {number: sources[owner] for number, owner in enumerate(owners) if owner in sources}
        return Contents(modules | self._experts.modules(), vocabulary)

    def _pop(self, number: int, part: str) -> Stored | None:
        key = self._unassigned[number].pop(part, None)
        return None if key is None else self._tensors[key]

    def _adapted_name(self, number: int) -> str:
        """The module's, or its weight's if that is in `target_parameters`, as for a router. Patterns go by this."""
        target = self._targets[number]
        weight = f"{target.name}.weight"
        return weight if target.kind == "linear" and self._matcher.is_target_parameter(weight) else target.name

    def _adapted(self, number: int) -> bool:
        target, head = self._targets[number], self._model.head
        tie = self._model.declares_tied and self._settings.ensure_weight_tying
        if number == head and tie and "a" in self._assigned.get(0, ()):
            if self._settings.target_modules is not None and "a" not in self._unassigned[head]:
                raise AdapterError(f"ensure_weight_tying is set, but the LoRA tensors of {target.name} are missing")
            return True
        if self._adapted_name(number) != target.name:
            return True
        return target.kind != "norm" and self._matcher.adapted(target.name, target.kind == "linear" and number != head)

    def _assign_factors(self) -> None:
        settings, absent = self._settings, []
        for number, target in self._modules.items():
            if not self._adapted(number):
                continue
            prefix = "embedding_" if target.kind == "embedding" else ""
            parts: dict[Role, str] = {"a": f"{prefix}a", "b": f"{prefix}b"}
            parts |= {"magnitude": "magnitude"} if settings.use_dora else {}
            parts |= {"lora_bias": "lora_bias"} if settings.lora_bias and not prefix else {}
            tensors = {role: tensor for role, part in parts.items() if (tensor := self._pop(number, part))}
            if not tensors:
                absent.append(target.name)
                continue
            if missing := [role for role in parts if role not in tensors]:
                names = {"a": "lora_A", "b": "lora_B", "magnitude": "lora_magnitude_vector", "lora_bias": "lora_B.bias"}
                raise AdapterError(f"{target.name} lacks its {names[missing[0]]}")
            if (magnitude := tensors.get("magnitude")) and magnitude.shape[1:] == (1,):
                tensors["magnitude"] = replace(magnitude, shape=magnitude.shape[:1])
            self._assigned[number] |= tensors
        if absent and settings.target_modules is not None:
            text = f"the configuration targets {len(absent)} modules that have no tensors, such as {absent[0]}"
            if settings.init_lora_weights is False:
                raise AdapterError(f"{text}, and with init_lora_weights=false PEFT would fill them at random")
            log.warning("An adapter is incomplete: %s. As in PEFT, they stay unchanged", text)

    def _assign_biases(self) -> None:
        for number in sorted(self._model.biased & self._unassigned.keys()):
            if bias := self._pop(number, "wrapped_bias" if "a" in self._assigned.get(number, ()) else "bias"):
                self._assigned[number]["bias"] = bias

    def _assign_weights(self) -> None:
        """A module has a copy of its own (`modules_to_save`), or a new value for the base, which may be tied."""
        own: dict[int, Stored] = {}
        base: dict[int, Stored] = {}
        settings, head = self._settings, self._model.head
        whole = {number for number, target in self._modules.items() if self._matcher.saved_whole(target.name)}
        tie = self._model.declares_tied and settings.ensure_weight_tying and bool(whole & {0, head})
        for number, target in self._modules.items():
            if target.kind == "linear" and number != head:
                if number in whole or "trained_weight" in self._unassigned[number]:
                    raise AdapterError(
                        f"it saves the whole weight of {target.name}, and modules_to_save is supported only for the "
                        f"embedding, the head and norms; {MERGE}"
                    )
                if self._unassigned[number].keys() & {
                    "weight",
                    "wrapped_weight",
                }:  # an unchanged one was left out before
                    raise AdapterError(
                        f"it saves the whole weight of {target.name}, which is not this model's; if that was frozen "
                        f"in training, save the adapter alone with PEFT's save_pretrained(); if not, {MERGE}"
                    )
                continue
            if number in whole or (tie and number in (0, head)):
                trained, plain = self._pop(number, "trained_weight"), self._pop(number, "weight")
                if saved := trained or plain:
                    own[number] = saved
                elif not tie:
                    raise AdapterError(f"modules_to_save names {target.name}, but its weight is missing")
            wrapped = number in own or "a" in self._assigned.get(number, ())
            if copy := self._pop(number, "wrapped_weight") or (None if wrapped else self._pop(number, "weight")):
                base[number] = copy
        if tie and not own.keys() & {0, head}:
            raise AdapterError("modules_to_save names the embedding, but its weight is missing")
        for weights, tied in ((own, tie), (base, self._model.tied)):
            if tied and (shared := weights.get(head) or weights.get(0)):  # PEFT loads the head's last
                weights[0] = weights[head] = shared
        for number, weight in (base | own).items():
            self._assigned[number]["weight"] = weight

    def _assign_tokens(self) -> None:
        given, head = self._settings.trainable_token_indices, self._model.head
        names = {number: self._matcher.spell(self._targets[number].name) for number in (0, head)}
        for name, ids in (given if isinstance(given, dict) else {names[0]: given}).items():
            if not (numbers := [number for number in names if names[number].endswith(name)]):
                raise AdapterError(
                    f"trainable_token_indices names {name!r:.80}, which is not the embedding or the head"
                )
            self._token_ids |= dict.fromkeys(numbers, ids) if ids else {}
        shared = self._model.declares_tied and 0 in self._token_ids
        shared = shared and self._token_ids.setdefault(head, self._token_ids[0]) == self._token_ids[0]
        if shared and self._matcher.saved_whole(self._targets[head].name):
            raise AdapterError("trainable_token_indices on a tied head that is in modules_to_save is not supported")
        for number in sorted(self._token_ids):
            rows = self._pop(number, "token_rows")
            if not (rows := self._assigned[0]["token_rows"] if shared and number == head else rows):
                raise AdapterError(f"{self._targets[number].name} lacks its trainable_tokens_delta")
            if "magnitude" in self._assigned[number]:
                raise AdapterError(f"{self._targets[number].name} has DoRA and trainable tokens, which PEFT cannot run")
            self._assigned[number]["token_rows"] = rows

    def _vocabulary(self) -> int:
        """The vocabulary size. If it exceeds the model's, the embeddings and the head need every new row."""
        size = self._targets[0].shape[0]
        sizes = [
            tensor.shape[role == "a"]
            for number in self._by_id
            for role, tensor in self._assigned.get(number, {}).items()
            if len(tensor.shape) == 2 and role in ("weight", "b" if number == self._model.head else "a")
        ]
        largest = max((max(ids) for ids in self._token_ids.values()), default=0)
        vocabulary = sizes[0] if sizes else max(size, largest + 1)
        if largest >= vocabulary:
            raise AdapterError(f"trainable_token_indices has the id {largest}, and the vocabulary only {vocabulary}")
        if not max(_MIN_VOCAB * size, self._targets[0].rows.start + 1) <= vocabulary <= min(_MAX_VOCAB * size, 1 << 24):
            raise AdapterError(
                f"it has a vocabulary of {vocabulary}, and this model of {size}; is it for another model?"
            )
        for number in self._by_id:
            if "weight" in self._assigned.get(number, ()):
                continue
            if vocabulary != size and self._model.declares_tied and not self._model.tied:
                raise AdapterError(
                    "it resizes the vocabulary, which in transformers ties this model's head to an embedding that "
                    f"differs, but it lacks the weight of {self._targets[number].name}; {self._how_to_save(number)}"
                )
            if not set(range(size, vocabulary)) <= set(self._token_ids.get(number, ())):
                raise AdapterError(
                    f"it has a vocabulary of {vocabulary} and this model of {size}, but it lacks the new rows of "
                    f"{self._targets[number].name}; {self._how_to_save(number)}"
                )
        if vocabulary != size:
            self._assigned.setdefault(self._model.head, {})  # the head must learn of it
        return vocabulary

    def _how_to_save(self, number: int) -> str:
        """Once LoRA targets the embedding or the head, save_embedding_layers saves only those that have it."""
        name, other = self._targets[number].name, self._model.head - number
        if number not in (0, self._model.head):
            return f"train it with {name.rpartition('.')[2]} in modules_to_save"
        if "a" in self._assigned.get(other, ()) and "a" not in self._assigned.get(number, ()):
            return (
                f"train it with {name.rpartition('.')[2]} in modules_to_save or target_modules, or add the trained "
                f"model's {name}.weight to its file as base_model.model.{name}.weight"
            )
        return "save it with save_embedding_layers=True"

    def _check_shapes(self, number: int, tensors: Mapping[Role, Stored], vocabulary: int) -> None:
        target = self._targets[number]
        whole = (vocabulary, target.shape[1]) if number in self._by_id else target.shape
        outputs, inputs = (whole[-1], whole[0]) if target.kind == "embedding" else (whole[0], whole[-1])
        rank = self._matcher.rank(self._adapted_name(number)) if "a" in tensors else 0
        if rank > self._model.max_rank:
            raise AdapterError(f"{target.name} has the rank {rank}, and max_lora_rank is {self._model.max_rank}")
        matrices = {"a": (rank, inputs), "b": (outputs, rank), "weight": whole}
        matrices["token_rows"] = len(self._token_ids.get(number, ())), whole[-1]
        for role, tensor in tensors.items():
            if tensor.shape != (expected := matrices.get(role, (outputs,))):
                key = self._keys.get(id(tensor), f"the magnitude of {target.name}")
                at_rank = f" at the configured rank {rank}" if role in ("a", "b") else ""
                raise AdapterError(
                    f"{key} has the shape {tensor.shape}, but this model needs {expected}{at_rank}; "
                    "is the adapter for another model?"
                )
