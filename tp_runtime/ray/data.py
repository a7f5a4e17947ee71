"""A Ray Data stage that answers each row."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tp_plugins.errors import ConfigError
from tp_runtime.ray.options import parse_options
from tp_runtime.sampling_params import SamplingParams

try:
    from ray.data import ActorPoolStrategy, Dataset

    from tp_runtime.ray.stage import Stage
except ImportError as error:
    raise ConfigError(f"the stage needs Ray Data: pip install 'tp-runtime[ray-data]' ({error})") from error

__all__ = ["generate"]

_BLOCKS_IN_FLIGHT = 8  # of each actor, so that others fill the batch while one waits for its longest answer


def generate(
    dataset: Dataset, model: str | os.PathLike[str], sampling_params: SamplingParams | None = None, *,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None, concurrency: int = 1, **options: Any,
) -> Dataset:  # fmt: skip
    """The dataset with an answer, or an error, beside each row. docs/ray.md lists the columns.

    Each of `concurrency` actors runs an `LLM(model, **options)`, and loads `adapters`, which are paths by name.
    """
    parsed = parse_options(options, "Ray Data")
    if not isinstance(sampling_params, SamplingParams | None):
        raise ConfigError(f"sampling_params must be a SamplingParams, not {type(sampling_params).__name__}")
    if type(concurrency) is not int or concurrency < 1:
        raise ConfigError(f"concurrency must be a positive integer, not {concurrency!r}")
    arguments: Sequence[Any] = os.fspath(model), sampling_params, dict(adapters or {}), options
    return dataset.map_batches(
        Stage,  # type: ignore[arg-type]
        fn_constructor_args=arguments,
        batch_size=parsed.max_num_seqs * parsed.data_parallel_size,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(size=concurrency, max_concurrent_calls_per_actor=_BLOCKS_IN_FLIGHT),
    )
