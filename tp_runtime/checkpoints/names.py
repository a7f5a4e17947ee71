"""The names of a language model's modules, alone and inside a multimodal model. Here they are always the first kind."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

# What a multimodal model has beside its language model, and Qwen3.5's draft layers.
OTHER_PARTS = (
    "audio_tower", "embed_audio", "embed_vision", "mtp", "multi_modal_projector", "vision_embedder", "vision_model",
    "vision_tower", "visual",
)  # fmt: skip
_NAME = re.compile(
    r"(?P<prefix>(?:(?:model|language_model)\.){0,4})"
    r"(?:(?P<decoder>(?:embed_tokens\w*|layers|norm|per_layer_\w+)(?:\..+)?)|(?P<head>lm_head(?:\..+)?))"
)
_OTHER_PART = re.compile(rf"(?:model\.)?({'|'.join(OTHER_PARTS)})(?:\..+)?")
_MIXTRAL_BLOCK = ".block_sparse_moe."  # which transformers now calls mlp
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def canonical(name: str) -> str:
    """A bare decoder's names lack the prefix `model.`, and those of a wrapped one have more than that."""
    if _MIXTRAL_BLOCK in name:
        parts = name.replace(_MIXTRAL_BLOCK, ".mlp.").split(".")
        name = ".".join(_MIXTRAL_PROJECTIONS.get(part, part) for part in parts)
    match = _NAME.fullmatch(name)
    return (match["head"] or f"model.{match['decoder']}") if match else name


def other_part(name: str) -> str | None:
    """The part outside the language model that a module or tensor belongs to, such as the vision tower."""
    return match[1] if (match := _OTHER_PART.fullmatch(name)) else None


class Naming(NamedTuple):
    """The prefixes of the decoder's modules and of the LM head in one file, and its name for a layer's MLP."""

    decoder: str = "model."
    head: str = ""
    mlp: str = ".mlp."

    @classmethod
    def of(cls, names: Iterable[str]) -> Naming:
        matches = list(filter(None, map(_NAME.fullmatch, names)))
        prefixes = {bool(match["decoder"]): match["prefix"] for match in matches}
        head = prefixes.get(False, "language_model." if prefixes.get(True, "").startswith("language_model.") else "")
        mlp = _MIXTRAL_BLOCK if any(_MIXTRAL_BLOCK in match.string for match in matches) else ".mlp."
        return cls(prefixes.get(True, f"{head}model."), head, mlp)

    def spell(self, name: str) -> str:
        """The file's name for a canonical one."""
        if not (match := _NAME.fullmatch(name)):
            return name
        if match["head"]:
            return self.head + match["head"]
        return self.decoder + match["decoder"].replace(".mlp.", self.mlp)
