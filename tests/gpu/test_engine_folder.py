"""An engine folder, from the command that builds it to its answers."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support.models import ADAPTERS, random_prompts, token_logprobs
from tp_runtime import LLM, SamplingParams

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("ranks", "foreign"), [pytest.param(2, False, marks=pytest.mark.nccl), (1, True)])
def test_a_folder_gives_pefts_answers_and_a_foreign_one_is_rebuilt(ray_session, zoo, tmp_path, caplog, ranks, foreign):
    command = f"build {zoo.model('llama')} -tp {ranks} --engine tensorrt --output {tmp_path} --dtype float32"
    limits = "--max-num-seqs 4 --max-num-batched-tokens 32 --max-lora-rank 32"
    subprocess.run([sys.executable, "-m", "tp_runtime", *command.split(), *limits.split()], check=True)
    if foreign:
        manifest = json.loads((tmp_path / "engine_manifest.json").read_text())
        manifest["toolchain"]["library"] = "tensorrt 9.0"
        (tmp_path / "engine_manifest.json").write_text(json.dumps(manifest))
    prompts, names = random_prompts([3, 40, 17, 9]), [None, *ADAPTERS]
    with LLM(tmp_path, share_gpus=torch.cuda.device_count() < ranks, num_gpu_blocks_override=16) as llm:
        assert [rank.engine for rank in llm.ranks()] == ["tensorrt"] * ranks
        for name, folder in zoo.adapters("llama").items():
            llm.load_adapter(name, folder)
        params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, prompt_logprobs=0)
        answers = llm.generate(prompts, params, names)
    assert ("the library was tensorrt 9.0" in caplog.text) == foreign
    for prompt, name, answer in zip(prompts, names, answers, strict=True):
        theirs = token_logprobs(zoo.reference("llama", name), prompt + answer.token_ids)
        torch.testing.assert_close(torch.tensor(answer.prompt_logprobs + answer.logprobs), theirs, atol=1e-3, rtol=0)
