"""Unsharded float64 references for the toolkit's layers."""

from dataclasses import dataclass

import torch

from tp_runtime.toolkit import LoraRuntimeParams

TYPES, LENGTHS = [0, 1, 0, 1, 0], [5, 40, 11, 7, 2]  # a generation request has one token, whatever its context
COUNTS = [5, 1, 11, 1, 2]
TOKENS = sum(COUNTS)


def matrix(*shape):
    return torch.randn(shape) / shape[-1] ** 0.5


@dataclass
class Adapter:
    a: torch.Tensor
    b: torch.Tensor
    scale: float = 1.0
    magnitude: torch.Tensor | None = None

    @classmethod
    def random(cls, shape, rank, dora=False):
        return cls(matrix(rank, shape[1]), matrix(shape[0], rank), 0.7, torch.rand(shape[0]) + 0.5 if dora else None)

    def load(self, session, layer, module=0):
        return session.load_lora(layer, self.a, self.b, scale=self.scale, magnitude=self.magnitude, module=module)

    def merged(self, weight):
        merged = weight.double() + self.scale * self.b.double() @ self.a.double()
        if self.magnitude is None:
            return merged
        return merged * (self.magnitude.double() / merged.norm(dim=1))[:, None]


def mixed(shape):
    """An adapter or None for each request. Two that are not neighbours share one."""
    shared = Adapter.random(shape, 3, dora=True)
    return [shared, None, Adapter.random(shape, 20), shared, Adapter.random(shape, 8, dora=True)]


def params_for(session, layer, *by_module, types=TYPES, lengths=LENGTHS, **more):
    ranks, pointers = [], []
    for module, adapters in enumerate(by_module):
        loaded = {id(adapter): adapter.load(session, layer, module) for adapter in adapters if adapter}
        ranks.append(
            torch.tensor([loaded[id(adapter)].rank if adapter else 0 for adapter in adapters], dtype=torch.int32)
        )
        pointers.append(torch.tensor([loaded[id(adapter)].pointers if adapter else (0, 0, 0) for adapter in adapters]))
    return LoraRuntimeParams(ranks, pointers, types, lengths, **more)


def linear(x, weight, bias=None, adapters=None, counts=COUNTS):
    rows = x.double().flatten(0, -2)
    parts = zip(rows.split(counts), adapters, strict=True) if adapters else [(rows, None)]
    y = torch.cat([part @ (one.merged(weight) if one else weight.double()).T for part, one in parts])
    return (y if bias is None else y + bias.double()).view(*x.shape[:-1], -1)


def assert_close(actual, expected, dtype=torch.float32):
    """Within a few roundings of the type, relative to the size of the values as a whole."""
    assert actual.dtype == dtype
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    scale = expected.square().mean().sqrt().item()
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance * scale)
