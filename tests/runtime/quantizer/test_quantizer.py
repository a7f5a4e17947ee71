import math
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support import quantized as q
from tests.support.models import byte_tokenizer, load, token_logprobs
from tp_plugins.errors import ConfigError, ModelError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.quantizer import Job, quantize, texts, writing
from tp_runtime.quantizer.schemes import CompensatedW4A8
from tp_runtime.tokenizer import Tokenizer

TEXT = topics["specialnames"][:3000].strip()


@pytest.fixture
def job(zoo, tmp_path):
    def make(quantization="w4a8", text=None, **settings):
        (tmp_path / "text.txt").write_bytes(TEXT.encode() if text is None else text)
        given = {"model": str(zoo.model("llama")), "output": tmp_path / "out", "device": "cpu"} | settings
        return Job(quantization=quantization, calibration=tmp_path / "text.txt", **given)

    return make


def held_out(zoo):
    return Tokenizer(zoo.model("llama")).encode(texts.hold_out(TEXT)[1])


@pytest.mark.parametrize("quantization", ["w4a8", "w4a8-g128"])
def test_w4a8_is_closer_to_the_model_than_plain_rounding_and_keeps_its_basis(zoo, job, monkeypatch, quantization):
    monkeypatch.setattr(writing, "_FILE_BYTES", 100_000)
    model, output, tokens = zoo.model("llama"), job().output, held_out(zoo)
    report = quantize(job(quantization))
    assert report.tokens == len(tokens)
    assert report.before == pytest.approx(math.exp(-token_logprobs(load(model), tokens).mean()), rel=1e-4)
    assert (output / "model.safetensors.index.json").exists() and Tokenizer(output).present
    assert not Checkpoint.open(output).changed_basis

    exact, ours = (q.local_logprobs(folder, tokens[:128]) for folder in (model, output))
    plain = q.local_logprobs(model, tokens[:128], quantization=quantization)
    assert q.distance(ours, exact) < 0.8 * q.distance(plain, exact)
    held = q.held_weights(output, 3)
    for name, module in q.linears(load(model)).items():
        assert q.distance(held[name], module.weight.data) < 0.25 * module.weight.std()
    theirs = q.dequantized(model, held, q.input_rounding(model, quantization, 1))
    assert report.after == pytest.approx(math.exp(-token_logprobs(theirs, tokens).mean()), rel=2e-3)


def test_the_command_writes_static_fp8_that_compressed_tensors_reads(zoo, job):
    from compressed_tensors.quantization import QuantizationConfig  # which the GPU tests do without

    given = job()
    arguments = [given.model, "--quantization", "fp8", "--calibration", given.calibration, "--output", given.output]
    done = subprocess.run([sys.executable, "-m", "tp_runtime", "quantize", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Quantised layer 2 of 2" in done.stderr and " before, " in done.stdout
    settings = QuantizationConfig.model_validate(Checkpoint.open(given.output).config.quantization_config)
    assert not settings.config_groups["group_0"].input_activations.dynamic
    assert load_file(given.output / "model.safetensors")["model.layers.1.mlp.up_proj.weight"].dtype == q.FP8
    tokens = held_out(zoo)[:128]
    ours = q.local_logprobs(given.output, tokens)[range(127), tokens[1:]]
    theirs, exact = (token_logprobs(load(folder), tokens) for folder in (given.output, given.model))
    assert q.distance(ours, theirs) < 0.2 * q.distance(theirs, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["fp8", "w4a8", "w4a8-g128"])
def test_a_gpu_quantises_as_well_as_the_cpu(zoo, job, tmp_path, quantization):
    tokens, errors = held_out(zoo)[:128], {}
    for device in ("cpu", "cuda"):
        quantize(job(quantization, device=device, output=tmp_path / device))
        quantized, exact = (q.local_logprobs(folder, tokens) for folder in (tmp_path / device, zoo.model("llama")))
        errors[device] = q.distance(quantized, exact)
    assert errors["cuda"] < 1.15 * errors["cpu"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, encoding):
    (tmp_path / "text").write_bytes(f"\n{TEXT}\n\n".replace("\n", "\r\n").encode(encoding))
    assert texts.read_text(tmp_path / "text") == TEXT


def test_bad_input_is_refused_and_leaves_nothing(zoo, job, tmp_path):
    for settings, complaint in [
        ({"text": b""}, "has 0 tokens"),
        ({"text": TEXT[:100].encode()}, "the last tenth of .* at least 32"),
        ({"text": b"caf\xe9"}, "not UTF-8"),
        ({"quantization": "awq"}, "expected one of fp8"),
        ({"evaluation": tmp_path / "none"}, "cannot read"),
        ({"evaluation": tmp_path / "text.txt"}, "part of the calibration text"),
        ({"output": zoo.model("llama")}, "already exists"),
        ({"output": tmp_path / "text.txt" / "out"}, "cannot write"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            quantize(job(**settings))
        assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_an_interruption_leaves_nothing(job, tmp_path, monkeypatch):
    def interrupt(*arguments):
        assert [path for path in tmp_path.glob(".out.partial-*/*.safetensors")] and not (tmp_path / "out").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(writing, "_FILE_BYTES", 1)
    monkeypatch.setattr(writing.Writer, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(job("fp8"))
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_every_chat_template_is_kept(zoo, job, tmp_path):
    model = shutil.copytree(zoo.model("llama"), tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = templates = {"default": "plain", "tool_use": "with tools", "rag": "with documents"}
    tokenizer.save_pretrained(model)
    quantize(job("fp8", model=str(model), calibration_tokens=64))
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates


def test_a_result_is_not_quantised_again_and_its_version_is_checked(job, tmp_path):
    quantize(job(calibration_tokens=64))
    with pytest.raises(ModelError, match="already quantised"):
        quantize(job(model=str(tmp_path / "out"), output=tmp_path / "again"))
    q.edit_config(tmp_path / "out", quantization_config=CompensatedW4A8(False).settings() | {"version": 2})
    with pytest.raises(ModelError, match="version 2"):
        Checkpoint.open(tmp_path / "out")


@pytest.mark.parametrize("grouped", [False, True])
def test_dead_inputs_and_constant_rows_round_to_finite_weights(grouped):
    weight = torch.randn(4, 200, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 0, 3
    _, real = CompensatedW4A8(grouped).round(weight, [4], [torch.zeros(5, 200)])
    torch.testing.assert_close(real[:2], weight[:2])
    assert q.distance(real, weight) < 0.15
