"""Writes a quantised checkpoint from a model and calibration text."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tp_plugins.errors import ConfigError, ModelError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.names import other_part
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.quantizer import texts
from tp_runtime.quantizer.runner import LayerwiseRunner, Windows
from tp_runtime.quantizer.schemes import SCHEMES
from tp_runtime.quantizer.writing import Writer, new_folder
from tp_runtime.tokenizer import Tokenizer
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.sources import Files


@dataclass(frozen=True)
class Job:
    model: str
    quantization: str
    calibration: Path
    output: Path
    evaluation: Path | None = None  # by default, the last tenth of `calibration`
    calibration_tokens: int = 32768
    evaluation_tokens: int = 4096
    device: str = "auto"


@dataclass(frozen=True)
class Report:
    """Perplexity on `tokens` tokens that calibration did not see."""

    before: float
    after: float
    tokens: int


@torch.inference_mode()
def quantize(job: Job) -> Report:
    if job.quantization not in SCHEMES:
        raise ConfigError(f"quantization={job.quantization!r} is invalid: expected one of {', '.join(SCHEMES)}")
    device, text = _device(job.device), texts.read_text(job.calibration)
    text, unseen = (text, texts.read_text(job.evaluation)) if job.evaluation else texts.hold_out(text)
    if job.evaluation and unseen and unseen in text:
        raise ConfigError(f"{job.evaluation} is part of the calibration text, so it cannot judge the result")
    with new_folder(job.output) as folder:
        checkpoint = Checkpoint.open(job.model)
        if checkpoint.format:
            raise ModelError(f"{checkpoint.folder} is already quantised; start from the original model")
        if checkpoint.config.num_experts:
            raise ModelError(f"{checkpoint.folder} is a mixture of experts, which can be quantised only as it loads")
        tokenizer, positions = Tokenizer(checkpoint.folder), checkpoint.config.max_position_embeddings
        unseen_name = str(job.evaluation or f"the last tenth of {job.calibration}")
        calibration = texts.windows(text, str(job.calibration), tokenizer, job.calibration_tokens, positions)
        evaluation = texts.windows(unseen, unseen_name, tokenizer, job.evaluation_tokens, positions)
        options = Options(max_model_len=min(texts.WINDOW, positions))
        log.info("Calibrating on %d tokens, on the %s", _count(calibration), "GPU" if device.type == "cuda" else "CPU")
        before = LayerwiseRunner(checkpoint, options, device, evaluation).perplexity("Evaluating the original")
        _write(checkpoint, job.quantization, LayerwiseRunner(checkpoint, options, device, calibration), Writer(folder))
        result = Checkpoint.open(folder)
        after = LayerwiseRunner(result, options, device, evaluation).perplexity("Evaluating the result")
    return Report(before, after, _count(evaluation))


def _write(checkpoint: Checkpoint, quantization: str, runner: LayerwiseRunner, writer: Writer) -> None:
    """Each layer is calibrated on what the layers before it give once they are rounded."""
    scheme, left, done = SCHEMES[quantization], dict(checkpoint.tensors or {}), itertools.count(1)

    def visit(targets: Sequence[AdapterTarget], weight: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        if not all(math.isfinite(tensor.abs().max()) for tensor in (weight, *inputs)):
            raise ModelError(
                f"the weights or inputs of {', '.join(target.name for target in targets)} hold NaN or infinity"
            )
        widths = {target.name: target.shape[0] for target in targets}  # a fused module is several targets
        modules, real = scheme.round(weight.float(), list(widths.values()), inputs)
        for name, tensors in zip(widths, modules, strict=True):
            del left[f"{name}.weight"]
            for role, tensor in tensors.items():
                writer.add(checkpoint.naming.spell(f"{name}.{role}"), tensor)
        if targets[0].name.endswith("down_proj"):
            log.info("Quantised layer %d of %d", next(done), checkpoint.config.num_hidden_layers)
        return real.to(weight.dtype)

    runner.hidden_states("Quantising", visit)
    for name, source in left.items():
        tensor = Named(name, source).read(Files(), torch.device("cpu")).view(source.shape)
        writer.add(checkpoint.naming.spell(name), tensor)
    writer.finish(checkpoint.folder, scheme.settings(sorted(set(filter(None, map(other_part, left))))))


def _device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise ConfigError(f"device={name!r} is invalid: expected one of auto, cpu, cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device is cuda, but PyTorch finds no GPU")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _count(windows: Windows) -> int:
    return sum(map(len, windows))
