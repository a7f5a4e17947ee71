"""A custom MLP on 2 ranks. One batch holds a request for each of two DoRA adapters and one for the plain network."""

import torch

from tp_runtime.toolkit import ColumnLinear, LoraRuntimeParams, RowLinear, Session, silu_mul

HIDDEN, INNER = 64, 160
SHAPES = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
torch.manual_seed(0)
weights = {name: 0.1 * torch.randn(shape) for name, shape in SHAPES.items()}
gate_up = ColumnLinear([weights["gate"], weights["up"]], gather_output=False)  # each rank has half of the outputs
down = RowLinear(weights["down"])  # and the matching half of the inputs
PLACES = {"gate": (gate_up, 0), "up": (gate_up, 1), "down": (down, 0)}  # layer and module


def random_dora(rank):
    return {
        name: {"a": 0.1 * torch.randn(rank, k), "b": 0.1 * torch.randn(n, rank), "magnitude": 0.5 + torch.rand(n)}
        for name, (n, k) in SHAPES.items()
    }


def mlp(x, gate_up_adapters, down_adapters):
    return x + down(silu_mul(gate_up(x, gate_up_adapters)), down_adapters)


def unsharded(x, adapter):
    merged = dict(weights)
    for name, dora in adapter.items():
        direction = weights[name] + dora["b"] @ dora["a"]
        merged[name] = dora["magnitude"][:, None] * direction / direction.norm(dim=1, keepdim=True)
    return x + (torch.nn.functional.silu(x @ merged["gate"].T) * (x @ merged["up"].T)) @ merged["down"].T


adapters, lengths = [random_dora(rank=4), random_dora(rank=16), {}], [7, 1, 3]
x = torch.randn(sum(lengths), HIDDEN)  # the requests' tokens lie back to back

with Session(tensor_parallel_size=2, engine="auto" if torch.cuda.device_count() >= 2 else "cpu") as session:
    loaded = {
        name: [session.load_lora(layer, **adapter[name], module=module) for adapter in adapters[:2]]
        for name, (layer, module) in PLACES.items()
    }

    def for_modules(*names):
        return LoraRuntimeParams(
            lora_ranks=[[lora.rank for lora in loaded[name]] + [0] for name in names],
            lora_weights_pointers=[[lora.pointers for lora in loaded[name]] + [(0, 0, 0)] for name in names],
            host_request_types=[0, 1, 0],  # context, generation, context
            host_context_lengths=lengths,
        )

    y = session.run(mlp, x, for_modules("gate", "up"), for_modules("down"))

for request, (ours, tokens) in enumerate(zip(y.split(lengths), x.split(lengths), strict=True)):
    error = (ours - unsharded(tokens, adapters[request])).abs().max()
    print(f"request {request}: largest difference from the unsharded network {error:.1e}")
