"""`tp-runtime quantize`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tp_runtime.cli.shared import exit_on_sigterm


def quantize(
    model: Annotated[str, typer.Argument(help="A folder or a hub id.", show_default=False)],
    quantization: Annotated[str, typer.Option(help="fp8, w4a8 or w4a8-g128.", show_default=False)],
    calibration: Annotated[Path, typer.Option(help="A text file like what the model will read.", show_default=False)],
    output: Annotated[Path, typer.Option(help="A new or empty folder.", show_default=False)],
    evaluation: Annotated[
        Path | None,
        typer.Option(help="Text to measure perplexity on. [default: the last tenth of the calibration text]"),
    ] = None,
    calibration_tokens: Annotated[
        int, typer.Option(min=32, max=1 << 22, help="The most tokens to calibrate on.")
    ] = 32768,
    evaluation_tokens: Annotated[int, typer.Option(min=32, max=1 << 22, help="The most tokens to evaluate on.")] = 4096,
    device: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
) -> None:
    """Write a quantised checkpoint that the model's adapters still fit, and print perplexity before and after."""
    from tp_runtime import quantizer
    from tp_runtime.quantizer import Job

    job = Job(model, quantization, calibration, output, evaluation, calibration_tokens, evaluation_tokens, device)
    with exit_on_sigterm():  # so that the partial folder goes
        report = quantizer.quantize(job)
    print(
        f"Perplexity on {report.tokens} held-out tokens: {report.before:.3f} before, {report.after:.3f} after "
        f"({report.after / report.before:.3f}x)\nWrote {output}"
    )
