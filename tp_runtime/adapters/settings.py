"""A PEFT adapter's configuration: what it may say, and which modules it targets with what rank and scale."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
import regex

from tp_plugins.errors import AdapterError
from tp_runtime.checkpoints.names import Naming
from tp_runtime.logger import log

# These matter only to training, or to a feature that another field switches on.
_NO_EFFECT = {
    "astra_config", "auto_mapping", "corda_config", "dora_simple", "eva_config", "fan_in_fan_out", "inference_mode",
    "loftq_config", "lora_dropout", "lora_ga_config", "megatron_config", "megatron_core", "merge_weights",
    "peft_version", "qalora_group_size", "revision", "runtime_config", "velora_config",
}  # fmt: skip
_OTHER_MATHS = {
    "alora_invocation_tokens": "activated LoRA, which applies to only part of a sequence",
    "arrow_config": "Arrow, which routes among adapters",
    "enable_lora": "the early merged-QKV layout",
    "kasa_config": "KaSA, which truncates the base weights",
    "layer_replication": "a rebuilt stack of layers",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA, which pools its inputs",
}
_PEFT_VERSION = (0, 22)  # the release whose fields are all listed here
_HARMLESS_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_ALTERING_INITS = ("pissa", "olora", "corda", "lora_ga", "astra")
_CONVERT = (
    "convert it to plain LoRA with PEFT's save_pretrained(folder, path_initial_model_for_weight_conversion=INITIAL), "
    "where INITIAL holds the adapter as it was saved before training"
)
MERGE = "merge it into the base that it was trained on with PEFT's merge_and_unload(), and serve that as the model"
WRAPPER = "base_model.model."  # before a module's name in PEFT's keys
_MATCHING_SECONDS, _ONE_MATCH_SECONDS = 5.0, 0.5
_MAX_REPEATS = 10_000
_PLAIN = regex.compile(r"[\w.]*")

Rank = Annotated[int, msgspec.Meta(ge=1)]
Ids = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=1 << 20)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of `LoraConfig` that decide the result."""

    peft_type: str
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    base_model_name_or_path: str = ""
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None  # None lets the tensors decide
    target_parameters: list[str] = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    modules_to_save: list[str] = []
    trainable_token_indices: Ids | dict[str, Ids] = []
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Settings:
        method = config.get("peft_type")
        if method not in ("LORA", "DORA"):  # the second is what DoRA's authors' own code writes
            raise AdapterError(f"the PEFT method (peft_type) {method!r:.40} is not supported, only LORA and its DoRA")
        for name, value in config.items():
            if name in _OTHER_MATHS and (value or value == {}):
                raise AdapterError(f"{name} is not supported: it selects {_OTHER_MATHS[name]}")
        _check_unknown_fields(config)
        if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
            raise AdapterError(f"task_type is {task!r:.40}, and only CAUSAL_LM is supported")
        try:
            given = {name: value for name, value in config.items() if value is not None}
            settings = msgspec.convert(given | ({"use_dora": True} if method == "DORA" else {}), cls)
        except msgspec.ValidationError as error:
            raise AdapterError(f"the configuration is invalid: {error}") from None
        _check_init(settings)
        if settings.use_dora and settings.lora_bias:
            raise AdapterError("use_dora and lora_bias are both set, which PEFT does not allow")
        if settings.target_parameters and (settings.use_dora or settings.lora_bias):
            raise AdapterError("target_parameters is set with use_dora or lora_bias, which PEFT does not allow")
        return settings


def _check_unknown_fields(config: Mapping[str, Any]) -> None:
    """PEFT ignores a field that it lacks, such as a trainer's note. But a later PEFT may have added this one."""
    listed = {*_NO_EFFECT, *Settings.__struct_fields__}
    if not (unknown := [name for name, value in config.items() if value and name not in listed]):
        return
    version = regex.match(r"(\d{1,9})\.(\d{1,9})", str(config.get("peft_version")))
    if version and (int(version[1]), int(version[2])) > _PEFT_VERSION:
        for name in unknown:
            if not name.startswith("unsloth"):
                raise AdapterError(
                    f"the unknown field {name:.80}={config[name]!r:.80} is switched on, and may change the answer in "
                    f"PEFT {version[0]}, which saved it; if it matters only to training, remove it"
                )
    log.warning("An adapter's configuration has fields that are ignored, as in PEFT: %.200s", ", ".join(unknown))


def _check_init(settings: Settings) -> None:
    init = settings.init_lora_weights
    if isinstance(init, bool) or init.lower() in _HARMLESS_INITS:
        return
    altered = f"init_lora_weights={init!r:.40} means that it was trained on altered base weights, so it is wrong here"
    if init.lower().startswith(_ALTERING_INITS):
        # PEFT's conversion keeps only lora_A and lora_B, and cannot rescale rsLoRA that has patterns.
        extras = settings.use_dora or settings.modules_to_save or settings.trainable_token_indices or settings.lora_bias
        patterned = settings.use_rslora and (settings.rank_pattern or settings.alpha_pattern)
        raise AdapterError(f"{altered}; {MERGE if extras or patterned or settings.bias != 'none' else _CONVERT}")
    if init.lower() == "loftq":
        raise AdapterError(
            f"{altered}; PEFT cannot convert LoftQ, so save the base that it made, serve that as the model and set "
            "init_lora_weights to true"
        )
    raise AdapterError(f"init_lora_weights={init!r:.40} is unknown, and may mean that the base weights were altered")


class ModuleMatcher:
    """Applies the settings to module names by PEFT's rules. A tenant wrote the patterns, so they get limited time.

    They were written for the model that the adapter was trained on, so names are first spelt as its `keys` spell them.
    """

    def __init__(self, settings: Settings, keys: Iterable[str]) -> None:
        self._settings, self.spell = settings, Naming.of(key.removeprefix(WRAPPER) for key in keys).spell
        self._compiled: dict[str, Any] = {}
        # Some tools write a key for every module. A plain one can match only a name that ends as it does.
        patterns = (*settings.rank_pattern, *settings.alpha_pattern)
        self._endings = {key: key.rpartition(".")[2] if _PLAIN.fullmatch(key) else "" for key in patterns}
        self.rank = functools.cache(self._rank)
        self._deadline = time.thread_time() + _MATCHING_SECONDS

    def _rank(self, name: str) -> int:
        return int(self._patterned(self._settings.rank_pattern, name, self._settings.r))

    def scale(self, name: str) -> float:
        settings, rank = self._settings, self.rank(name)
        alpha = self._patterned(settings.alpha_pattern, name, settings.lora_alpha)
        if not abs(alpha) < 1e30:
            raise AdapterError(f"lora_alpha is {alpha} for {name}")
        return alpha / (math.sqrt(rank) if settings.use_rslora else rank)

    def saved_whole(self, name: str) -> bool:
        return self._listed(self._settings.modules_to_save, self.spell(name))

    def is_target_parameter(self, name: str) -> bool:
        entries = self._settings.target_parameters
        return bool(entries) and self._listed(entries, self.spell(name))

    def adapted(self, name: str, inner_linear: bool) -> bool:
        name, targets = self.spell(name), self._settings.target_modules
        if self._listed(self._settings.exclude_modules, name):
            return False
        if any(f".{saved}." in f".{name}." for saved in self._settings.modules_to_save):
            return False
        if targets is None:
            return True
        if isinstance(targets, str):
            return inner_linear if targets.lower() == "all-linear" else self._listed(targets, name)
        return name in targets or (self._listed(targets, name) and self._in_layers(name))

    def _in_layers(self, name: str) -> bool:
        layers, patterns = self._settings.layers_to_transform, self._settings.layers_pattern
        if layers == []:
            return True
        for pattern in ([patterns] if isinstance(patterns, str) and patterns else patterns) or ["[^.]*"]:
            if match := self._match(rf"(?:.*?\.)??{pattern}\.(?P<layer>\d+)\..*", name):
                return int(match["layer"] or -1) in ([layers] if isinstance(layers, int) else layers)
        return False

    def _listed(self, entries: list[str] | str, name: str) -> bool:
        if isinstance(entries, str):
            return bool(self._match(entries, name))
        return name in entries or any(name[at + 1 :] in entries for at, letter in enumerate(name) if letter == ".")

    def _patterned(self, values: Mapping[str, float], name: str, default: float) -> float:
        name = self.spell(name) if values else name
        for key, value in values.items():
            if name.endswith(self._endings[key]) and self._match(rf"(.*\.)?({key})", name):
                return value
        return default

    def _match(self, pattern: str, name: str) -> Any:
        try:
            if pattern not in self._compiled:
                repeats = math.prod(max(int(count), 1) for count in regex.findall(r"[{,](\d{1,9})", pattern))
                if repeats > _MAX_REPEATS or len(pattern) > 1 << 16:
                    raise AdapterError(f"the pattern {pattern!r:.80} is too large")
                self._compiled[pattern] = regex.compile(pattern, cache_pattern=False)
            if (left := self._deadline - time.thread_time()) <= 0:
                raise TimeoutError
            return self._compiled[pattern].fullmatch(name, timeout=min(left, _ONE_MATCH_SECONDS), concurrent=False)
        except (regex.error, RecursionError) as error:
            raise AdapterError(f"the pattern {pattern!r:.80} is not a regular expression: {error}") from None
        except TimeoutError:
            raise AdapterError(f"matching the pattern {pattern!r:.80} takes too long") from None
