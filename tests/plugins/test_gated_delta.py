import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from tests.support.gated_delta import make_batch, make_inputs
from tp_plugins.gated_delta import GatedDeltaNet

STATES = ("conv_state", "recurrent_state", "pending", "pending_sums")
SMALL = GatedDeltaNet(2, 4, 24, 20, norm_module=1)
# Each sequence's tokens, first position, adapter slot and blocks. Block 0 is a saved state, and 10 and 11 hold NaN.
BATCHES = {
    "decode": [(1, 0, 0, [10]), (1, 7, 1, [3]), (1, 16, 1, [4]), (1, 64, 1, [0, 11]), (1, 64, 2, [0, 2])],
    "mixed": [(2, 5, 0, [4]), (1, 64, 0, [0, 1]), (131, 0, 1, [10]), (1, 2, 1, [5]), (64, 64, 2, [0, 11])],
}


def check(op, batch, inputs):
    """Errors are measured by row, since the rounding of a whole chunk's operands goes into each value."""
    before, copies = ({role: tensor.clone() for role, tensor in inputs.items()} for _ in range(2))
    (expected,), (actual,) = op.reference(batch, copies), op.run(batch, inputs)
    used, written = len(batch.sequences.tokens), [span.target for span in batch.spans()]
    assert expected[:used].isfinite().all()
    pairs = [(actual[:used], expected[:used]), *((inputs[role][written], copies[role][written]) for role in STATES)]
    for ours, theirs in pairs:
        assert ours.isnan().equal(theirs.isnan())  # where nothing is pending yet
        errors, sizes = (x.nan_to_num().flatten(1).norm(dim=1) for x in (ours.float() - theirs, theirs.float()))
        assert (errors <= 4 * max(torch.finfo(actual.dtype).eps, 1e-5) * sizes).all()
    for role in STATES:
        inputs[role][written] = before[role][written]
        torch.testing.assert_close(inputs[role], before[role], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize(("op", "taps"), [(SMALL, 3), (GatedDeltaNet(1, 2, 128, 128, norm_module=1), 4)])
def test_kernels_match_the_reference(kernel_device, kind, op, taps):
    batch = make_batch(kernel_device, op, BATCHES[kind], padded=True)
    inputs = make_inputs(kernel_device, op, len(batch.tokens), taps)
    inputs["y"][len(batch.sequences.tokens) :] = float("nan")
    check(op, batch, inputs)


def test_float32_with_the_gates_in_a_tensor_of_their_own(kernel_device):
    op = GatedDeltaNet(1, 3, 16, 32, norm_module=1)
    batch = make_batch(kernel_device, op, BATCHES["mixed"], dtype=torch.float32)
    inputs = make_inputs(kernel_device, op, len(batch.tokens), dtype=torch.float32)
    inputs["y"], inputs["gates"] = (part.contiguous() for part in inputs["y"].tensor_split([-6], 1))
    check(op, batch, inputs)


def test_more_prefills_than_thread_blocks(kernel_device):
    op = GatedDeltaNet(1, 1, 16, 16, norm_module=1)
    batch = make_batch(kernel_device, op, [(2 + block % 3, 0, 0, [block]) for block in range(20)])
    check(op, batch, make_inputs(kernel_device, op, len(batch.tokens), blocks=20))


def test_a_repeated_token_that_is_never_forgotten(kernel_device):
    """Equal keys with beta near 1 are the worst case for the inverse of a chunk's system."""
    op = GatedDeltaNet(1, 1, 16, 16, norm_module=1)
    batch = make_batch(kernel_device, op, [(128, 0, 0, [1])], dtype=torch.float32)
    inputs = make_inputs(kernel_device, op, 128, dtype=torch.float32)
    inputs["y"][:, :32] = inputs["y"][0, :32].clone()
    inputs["y"][:, -2] = 8
    check(op, batch, inputs)


def test_the_reference_matches_transformers_however_the_tokens_are_cut_into_steps():
    cpu, op = torch.device("cpu"), SMALL
    config = Qwen3_5TextConfig(
        hidden_size=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=24,
        linear_value_head_dim=20,
    )
    layer, x = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False), torch.randn(150, 32)
    layer.A_log.copy_(torch.linspace(-4, 1, 4))
    y = torch.cat([getattr(layer, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a")], 1)
    inputs = make_inputs(cpu, op, 0, dtype=torch.float32)
    inputs |= {"conv_weight": layer.conv1d.weight, "norm_weight": layer.norm.weight.normal_()}
    inputs |= {"A_log": layer.A_log, "dt_bias": layer.dt_bias}
    outputs, start = [], 0
    for part in y.split([1, 2, 70, *[1] * 18, 3, *[1] * 6, 50]):
        batch = make_batch(cpu, op, [(len(part), start, 0, [10])])
        outputs += op.reference(batch, inputs | {"y": part})
        start += len(part)
    torch.testing.assert_close(layer.out_proj(torch.cat(outputs)), layer(x[None])[0], rtol=1e-4, atol=1e-5)
