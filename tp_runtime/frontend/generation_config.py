"""Sampling defaults from a model's generation_config.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tp_plugins.errors import ModelError, RequestError
from tp_runtime.checkpoints.files import read_json
from tp_runtime.logger import log
from tp_runtime.sampling_params import SamplingParams

_FIELDS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_FIELDS["max_new_tokens"] = "max_tokens"


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """As arguments of `SamplingParams`."""
    path = folder / "generation_config.json"
    saved = read_json(path, ModelError) if path.is_file() else {}
    defaults = {ours: saved[theirs] for theirs, ours in _FIELDS.items() if saved.get(theirs) is not None}
    if saved.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ModelError(f"{path}: {error}") from None
    log.info("Sampling defaults from %s: %s", path, defaults or "none")
    return defaults
