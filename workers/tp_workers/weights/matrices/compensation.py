"""Calibrated 4-bit quantisation: clipping, then the error compensation of GPTQ (Frantar et al., 2022).

Neither rotates nor rescales a channel, so the model's adapters still fit.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tp_plugins.quantize import GROUP, SMALLEST_MAXIMUM
from tp_workers.weights.matrices.w4a8 import PROTECTED, Rows, channel_grid, in_groups

_KEPT = (1.0, 0.94, 0.88, 0.82, 0.76, 0.7, 0.62, 0.54)  # the shares of a range that clipping tries
_DAMPING = 0.05  # of the mean input energy; it keeps the fit from leaning on directions that the text hardly showed
_BLOCK = 128  # columns whose errors reach the later ones in one GEMM

Grid = tuple[Tensor, Tensor]  # the step between levels, and the lowest level


def round_with_inputs(weight: Tensor, moments: Tensor, grouped: bool) -> Rows:
    """`weight` is float32 [N, K], and `moments` is x^T x of the calibration tokens."""
    moments = moments.clone()
    energy = moments.diagonal()
    energy += _DAMPING * energy.mean().clamp(min=SMALLEST_MAXIMUM)
    if not grouped:
        steps, floors = _best_grid(weight[:, None], energy, _channel_grid)
        return Rows(_compensate(weight, moments, steps, floors), steps[:, 0], -floors[:, 0])
    scales = weight.abs().amax(1).clamp(min=SMALLEST_MAXIMUM) / PROTECTED
    weight = weight / scales[:, None]
    importance = torch.nn.functional.pad(energy, (0, -len(energy) % GROUP)).view(-1, GROUP)
    steps, floors = _best_grid(in_groups(weight), importance, _group_grid)
    return Rows(_compensate(weight, moments, steps, floors), scales, steps=steps, floors=floors)


def _channel_grid(low: Tensor, high: Tensor) -> Grid:
    scales, zeros = channel_grid(low, high)
    return scales, -zeros


def _group_grid(low: Tensor, high: Tensor) -> Grid:
    """Whole numbers, centred on the range, with every level inside int8."""
    steps = ((high - low) / 15).round().clamp(min=1)
    return steps, ((low + high) / 2 - 7.5 * steps).round().clamp(min=-128).minimum(127 - 15 * steps)


def _best_grid(groups: Tensor, importance: Tensor, grid: Callable[[Tensor, Tensor], Grid]) -> Grid:
    """For each of [N, groups, size], the clipped grid with the least error, weighted by each input's energy."""
    low, high = groups.aminmax(dim=2)
    tried = []
    for kept in _KEPT:
        steps, floors = grid(low * kept, high * kept)
        levels = (groups - floors[..., None]) / steps[..., None]
        errors = (levels.round().clamp_(0, 15).sub_(levels).square_() * importance).sum(2) * steps.square()
        tried.append((errors, steps, floors))
    errors, steps, floors = map(torch.stack, zip(*tried, strict=True))
    best = errors.argmin(0, keepdim=True)
    return steps.gather(0, best)[0], floors.gather(0, best)[0]


def _compensate(weight: Tensor, moments: Tensor, steps: Tensor, floors: Tensor) -> Tensor:
    """Round a column at a time, the most energetic first, and move each one's error onto those still to come."""
    order = moments.diagonal().argsort(descending=True, stable=True)
    # The upper Cholesky factor of the inverse, from one factorisation of the matrix in reverse order.
    reverse = order.flip(0)
    upper = torch.linalg.cholesky(moments[reverse][:, reverse].double()).flip(0, 1).float()
    spread = torch.linalg.solve_triangular(upper, torch.eye(len(order), device=weight.device), upper=True)
    spread /= spread.diagonal().clone()[:, None]
    groups = (order // GROUP).clamp(max=steps.shape[1] - 1).tolist()
    columns, steps, floors = weight.T[order], steps.T.contiguous(), floors.T.contiguous()
    codes = torch.empty_like(columns)
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        for index in range(start, stop):
            step, error = steps[groups[index]], columns[index].sub_(floors[groups[index]])
            code = torch.div(error, step, out=codes[index]).round_().clamp_(0, 15)
            error.addcmul_(code, step, value=-1)
            columns[index + 1 : stop].addr_(spread[index, index + 1 : stop], error, alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return codes.to(torch.uint8)[order.argsort()].T.contiguous()
