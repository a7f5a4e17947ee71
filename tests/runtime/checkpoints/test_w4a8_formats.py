import pathlib

import pytest
import torch

from tests.support import quantized as q
from tests.support.models import ALL, load, write_adapter
from tp_plugins.errors import ConfigError, ModelError
from tp_plugins.qserve_gemm.packing import unpack_qserve
from tp_runtime import LLM
from tp_runtime.checkpoints import Checkpoint

UP = "model.layers.0.mlp.up_proj"
# Where each of 32 channels sits in a table of groups.
ORDERS = {
    "omniserve": [4 * (u % 8) + u // 8 for u in range(32)],
    "deepcompressor": [u // 16 * 16 + 2 * (u % 8) + u // 8 % 2 for u in range(32)],
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return q.write_model(tmp_path_factory.mktemp("original"), 256, 384)


def qserve_bytes(codes):
    """QServe's packing, one element at a time."""
    width, depth = codes.shape
    n, k = torch.meshgrid(torch.arange(width), torch.arange(depth), indexing="ij")
    byte = 512 * (n // 32 * (depth // 32) + k // 32) + 64 * (n % 8) + 16 * (k // 4 % 4) + 8 * (k // 16 % 2)
    byte += 4 * (n // 8 % 2) + k % 4
    flat = torch.zeros(width * depth // 2, dtype=torch.int64)
    flat.index_add_(0, byte.flatten(), (codes.long() << 4 * (n // 16 % 2)).flatten())
    return flat.to(torch.int8).view(width, depth // 2)


def permuted(table, layout):
    result = torch.empty(table.shape[::-1], dtype=torch.int8)
    channels = torch.arange(len(table))
    result[:, channels // 32 * 32 + torch.tensor(ORDERS[layout])[channels % 32]] = table.T.long().to(torch.int8)
    return result


def omniserve(original, layout=None):
    """Per channel, or in groups with this layout."""
    modules, real = {}, {}
    for name, module in q.linears(load(original)).items():
        if layout:
            (codes, s1, s2, z2), real[name] = q.w4a8_groups(module.weight.data)
            tables = {"s2_scales": permuted(s2, layout), "s2_zeros": permuted(z2, layout)}
        else:
            (codes, s1, zero), real[name] = q.w4a8_channels(module.weight.data)
            tables = {"s1_szeros": zero[:, 0]}
        modules[name] = {"qweight": qserve_bytes(codes), "s1_scales": s1[:, 0], **tables}
    return modules, real


def test_unpacking_follows_qserves_worked_examples():
    places = {(8, 0): 4, (0, 16): 8, (0, 4): 16, (1, 0): 64, (0, 32): 512, (32, 0): 1024, (16, 0): 0, (61, 54): 1886}
    for (n, k), byte in places.items():
        packed = torch.zeros(2048, dtype=torch.uint8)
        packed[byte] = 0x50 if n % 32 >= 16 else 0x05
        codes = unpack_qserve(packed.view(64, 32))
        assert codes[n, k] == codes.sum() == 5


@pytest.mark.parametrize(
    ("layout", "file"),
    [(None, "pytorch_model.bin"), ("omniserve", "model.safetensors"), ("deepcompressor", "quant_model.pt")],
)
def test_packed_checkpoints_load_by_themselves(tmp_path, original, layout, file):
    modules, real = omniserve(original, layout)
    folder = q.save_checkpoint(tmp_path, original, modules, file=file)
    assert Checkpoint.open(folder).changed_basis
    for ranks in (1, 3, 4):
        torch.testing.assert_close(q.held_weights(folder, ranks), real)


def test_an_order_that_cannot_be_inferred_needs_the_option(tmp_path, original):
    modules, real = omniserve(original, "deepcompressor")
    first = modules["model.layers.0.self_attn.q_proj"]
    first["s2_scales"][:], first["s2_zeros"][:] = 8, -60
    folder = q.save_checkpoint(tmp_path, original, modules)
    with pytest.raises(ConfigError, match=r"q_proj\.s2_scales .* set w4a8_layout"):
        q.shards(folder, 1)
    torch.testing.assert_close(q.held_weights(folder, 2, w4a8_layout="deepcompressor")[UP], real[UP])
    assert q.distance(q.held_weights(folder, 2, w4a8_layout="omniserve")[UP], real[UP]) > 0.01


def test_a_zero_that_is_stored_modulo_256_is_read_so(tmp_path, original):
    modules, _ = omniserve(original, "omniserve")
    codes = torch.randint(1, 16, (384, 256))
    modules[UP]["qweight"], modules[UP]["s2_scales"][:], modules[UP]["s2_zeros"][:] = qserve_bytes(codes), 17, 256 - 136
    held = q.held_weights(q.save_checkpoint(tmp_path, original, modules), 1)
    torch.testing.assert_close(held[UP], (codes * 17 - 136) * modules[UP]["s1_scales"][:, None])


@pytest.mark.parametrize(
    ("layout", "role", "change", "complaint"),
    [
        (None, "s1_scales", torch.zeros_like, "above zero"),
        (None, "s1_scales", lambda x: x[1:], "shape"),
        (None, "s1_szeros", lambda x: x * torch.nan, "NaN"),
        (None, "s1_szeros", None, "no tensor"),
        (None, "qweight", lambda x: x.T, "shape"),
        ("omniserve", "s2_scales", torch.zeros_like, "above zero"),
        ("omniserve", "s2_scales", None, "no tensor"),
        ("omniserve", "s2_zeros", torch.zeros_like, "overflow int8"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, original, layout, role, change, complaint):
    modules, _ = omniserve(original, layout)
    tensor = modules[UP].pop(role)
    modules[UP] |= {role: change(tensor)} if change else {}
    with pytest.raises(ModelError, match=complaint) as caught:
        q.held_weights(q.save_checkpoint(tmp_path, original, modules), 1)
    assert f"{UP}.{role}" in str(caught.value)


def deepcompressor(folder, original, grouped, old=False, noise=0.0):
    modules, real, scales = {}, {}, {}
    for name, module in q.linears(load(original)).items():
        (_, s1, *rest), real[name] = (q.w4a8_groups if grouped else q.w4a8_channels)(module.weight.data)
        step, zero = (rest[0], -rest[1]) if grouped else (s1, rest[0])
        tables = {"scale.0": s1} | ({"scale.1": step} if grouped else {})
        tables |= {"zero": zero / step - 8} if old else {"scaled_zero": zero}
        scales |= {f"{name}.weight.{role}": x.T.contiguous().T[:, None, :, None] for role, x in tables.items()}
        modules[name] = {"weight": (real[name] + noise * torch.randn_like(real[name])).half()}
    q.save_checkpoint(folder, original, modules, file="model.pt")
    torch.save(scales, folder / "scale.pt")
    return real


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_deepcompressors_pair_of_files_loads_by_itself(tmp_path, original, grouped, old):
    real = deepcompressor(tmp_path, original, grouped, old)
    for ranks in (1, 3):
        torch.testing.assert_close(q.held_weights(tmp_path, ranks), real)


def test_weights_off_their_grid_are_refused(tmp_path, original):
    deepcompressor(tmp_path, original, grouped=False, noise=0.02)
    with pytest.raises(ModelError, match=r"q_proj\.weight does not lie on the 4-bit grid"):
        q.held_weights(tmp_path, 1)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "cut short"),
        (lambda path: torch.save({"x": pathlib.Path("x")}, path), "more than tensors"),
        (lambda path: torch.save([torch.ones(1)], path), "dict of tensors"),
        (pathlib.Path.unlink, r"not the scale\.pt"),
    ],
)
def test_a_damaged_pickle_is_refused(tmp_path, original, damage, complaint):
    deepcompressor(tmp_path, original, grouped=False)
    damage(tmp_path / "scale.pt")
    with pytest.raises(ModelError, match=complaint):
        Checkpoint.open(tmp_path)


def test_an_adapter_on_a_rotated_checkpoint_gets_a_warning(ray_session, tmp_path, original, caplog):
    folder = q.save_checkpoint(tmp_path / "model", original, omniserve(original)[0], file="pytorch_model.bin")
    with LLM(folder, engine="cpu") as llm:
        assert "rotated or smoothed" not in caplog.text
        llm.load_adapter("a", write_adapter(original, tmp_path / "adapter", r=4, target_modules=ALL))
    assert "rotated or smoothed" in caplog.text
