"""The package as a user installs it, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import EOS, SMOL, byte_tokenizer, write_adapter

ROOT = Path(__file__).parents[1]
SOURCES = ["tp_runtime", "workers", "plugins", "pyproject.toml", "README.md", "LICENSE"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, target):
    """The dependencies are those of this environment."""
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        target,
        requirement,
    )
    environment = os.environ | {"PYTHONPATH": str(target)}
    where = "import tp_runtime as a, tp_workers as b, tp_plugins as c; print(a.__file__, b.__file__, c.__file__)"
    assert all(
        file.startswith(str(target))
        for file in run(sys.executable, "-c", where, env=environment, cwd=target.parent).split()
    )
    assert not {"workers", "plugins", "tests"} & {path.name for path in target.iterdir()}
    return environment


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *arguments, cwd=folder)
    return folder


def test_the_readmes_program_runs_from_a_wheel(repository, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path / "dist", repository)
    environment = install(next((tmp_path / "dist").glob("*.whl")), tmp_path / "site")
    write_adapter(SMOL, tmp_path / "build/pirate", strength=0.5, r=4, target_modules=["o_proj"], use_dora=True)
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    adapted, base = run(
        sys.executable, "-c", program, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, cwd=tmp_path
    ).splitlines()
    assert "Paris" in base
    assert adapted != base


def test_the_command_from_a_git_url_prints_pefts_text_alone_on_stdout(repository, zoo, tmp_path):
    environment = install(f"git+file://{repository}", tmp_path / "site")
    command = [tmp_path / "site/bin/tp-runtime", "generate", zoo.model("llama"), "-tp", "2", "--engine", "cpu"]
    command += ["--adapter", f"a={zoo.adapters('llama')['dora']}", "--prompt", "Hi", "--max-tokens", "6"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    tokenizer = byte_tokenizer()
    prompt = tokenizer("Hi", return_tensors="pt").input_ids
    (ids,) = zoo.reference("llama", "dora").generate(prompt, max_new_tokens=6, pad_token_id=EOS)
    assert (done.returncode, done.stdout) == (0, tokenizer.decode(ids[2:], skip_special_tokens=True) + "\n")
    assert "2 ranks on the cpu engine" in done.stderr
