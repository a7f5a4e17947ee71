"""Real `mpirun`, against the same model on Ray."""

import json
import sys

import pytest

from tests.support.batch_files import completion_line, read_rows, texts, write_lines
from tests.support.sandbox import eventually, hiding, need
from tp_runtime import SamplingParams

pytestmark = pytest.mark.timeout(600)
MPIRUN = [
    "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1",
    "--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo",
]  # fmt: skip
CLI = [sys.executable, "-m", "tp_runtime"]


@pytest.fixture(autouse=True)
def open_mpi():
    need("mpirun")


def test_generate_prints_rays_answer_once_and_starts_no_ray(sandbox, zoo, tiny_llm):
    adapter = f"dora={zoo.adapters('llama')['dora']}"
    options = ["--prompt", "Hello", "--max-tokens", 8, "--temperature", 1, "--seed", 5, "--adapter", adapter]
    done = sandbox.run(*MPIRUN, "-n", 2, *CLI, "generate", zoo.model("llama"), *options, "--launcher", "mpi")
    (expected,) = tiny_llm.generate("Hello", SamplingParams(max_tokens=8, temperature=1, seed=5), "dora")
    assert done.stdout == expected.text.replace("\r\n", "\n").replace("\r", "\n") + "\n"
    assert "Ready: 2 ranks" in done.stderr
    assert not (sandbox.temp / "ray").exists()
    assert not sandbox.processes()


def test_batch_with_a_rank_that_cannot_see_the_files(sandbox, zoo, tiny_llm, tmp_path):
    model, names = zoo.model("llama"), [None, "lora", "dora"] * 2
    prompts = [f"Question {index}" for index in range(len(names))]
    lines = [completion_line(prompt, name or str(model), prompt) for prompt, name in zip(prompts, names, strict=True)]
    write_lines(tmp_path / "in.jsonl", lines)
    command = [*CLI, "batch", model, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    command += ["--launcher", "mpi", *(f"--adapter={name}={zoo.adapters('llama')[name]}" for name in names[1:3])]
    (private := sandbox.folder / "driver").mkdir()
    driver, remote = ["env", f"TMPDIR={private}", *command], [*hiding(model.parent, tmp_path, private), *command]
    sandbox.run(*MPIRUN, "-n", 1, *driver, ":", "-n", 1, *remote)
    answers = tiny_llm.generate(prompts, SamplingParams(max_tokens=6, temperature=0), names)
    expected = {prompt: [answer.text] for prompt, answer in zip(prompts, answers, strict=True)}
    assert texts(read_rows(tmp_path / "out.jsonl")) == expected


def test_an_error_on_one_rank_ends_all_of_them_with_the_cause(sandbox, zoo):
    faulty = (
        "from tp_workers.runner.model_runner import ModelRunner; from tp_runtime.cli import main\n"
        "def step(*_): raise OSError('the card fell off the bus')\n"
        "ModelRunner.execute_model = step; main()"
    )
    arguments = ["generate", zoo.model("llama"), "--prompt", "Hello", "--launcher", "mpi"]
    ranks = ["-n", 1, *CLI, *arguments, ":", "-n", 1, sys.executable, "-c", faulty, *arguments]
    done = sandbox.run(*MPIRUN, *ranks, status=None)
    assert "error: rank 1 (pid " in done.stderr
    assert "OSError: the card fell off the bus" in done.stderr
    assert eventually(lambda: not sandbox.processes())


def test_mpi_carries_the_nccl_id_and_collectives_of_every_type(sandbox):
    done = sandbox.run(*MPIRUN, "-n", 3, sys.executable, "tests/cluster/drivers/mpi_collectives.py")
    sums = {kind: [[4, 4], [[1, 1], [3, 3]]] for kind in ("bfloat16", "float16", "float32", "float64", "int32")}
    assert json.loads(done.stdout) == sums | {"id": "00" + "ff" * 126 + "00"}
