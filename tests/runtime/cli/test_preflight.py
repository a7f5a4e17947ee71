"""What the commands refuse before they start any rank."""

import logging
import shutil
import sys

import pytest
from typer.testing import CliRunner

from tests.support.batch_files import completion_line, write_lines
from tp_runtime import SamplingParams
from tp_runtime.cli import app, main
from tp_runtime.logger import log


@pytest.fixture
def refusal(zoo, tmp_path, monkeypatch):
    """Runs a command in a folder that has the adapter `dir/dora`, and gives its message."""
    shutil.copytree(zoo.adapters("llama")["dora"], tmp_path / "dir/dora")
    write_lines(tmp_path / "in.jsonl", [completion_line("1", "base", "Hi")])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tp_runtime.core.client.make_launcher", lambda *_: pytest.fail("the ranks started"))
    monkeypatch.setattr(log, "handlers", [])

    def run(command, *arguments, model=None):
        monkeypatch.setattr(
            sys, "argv", ["tp-runtime", command, str(model or zoo.model("llama")), *map(str, arguments)]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    yield run
    log.setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    "command", ["generate --prompt Hi", "batch -i in.jsonl -o out.jsonl", "serve --port 0", "bench"]
)
def test_every_command_checks_its_adapters_first(refusal, tmp_path, command):
    missing = refusal(*command.split(), "--adapter", "a=./nope", model="./no-model-either")
    assert missing == "error: cannot load the adapter 'a': there is no folder nope"
    assert "--max-lora-rank is 1" in refusal(*command.split(), "--adapter", "a=dir/dora", "--max-lora-rank", 1)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--adapter a=dir", "has neither adapter_config.json"),
        (f"--adapter {'a' * 256}=dir/dora", "an adapter's name is 1 to 255"),
        ("--adapter dora=dir --adapter-dir dir", "--adapter gives the name 'dora' to dir, but --adapter-dir gives it"),
        ("--adapter-dir dir --use other", "--use names 'other'"),
        ("--adapter-dir dir --use dora --max-lora-rank 1", "--max-lora-rank is 1"),
        ("--adapter-dir nope", "--adapter-dir nope is not a folder"),
        ("--max-loras 0", "--max-loras 0 is invalid"),
        ("--engine gpu", "--engine gpu is invalid: expected one of auto, cpu, cuda"),
        ("--top-p 2", "--top-p must be"),
        ("--max-model-len 2", "which leaves no room within --max-model-len 2"),
        ("--prompt=", "--prompt is empty"),
    ],
    ids=lambda text: text[:30],
)
def test_generate_names_the_flag_at_fault(refusal, arguments, words):
    assert words in refusal("generate", "--prompt", "Hi", *arguments.split())


def test_chat_needs_a_template(refusal, zoo, tmp_path):
    model = shutil.copytree(zoo.model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    assert "no chat template, which --chat needs" in refusal("generate", "--prompt", "Hi", "--chat", model=model)


def test_an_adapter_may_also_be_in_the_adapter_dir(tiny_llm, zoo, tmp_path):
    folder = shutil.copytree(zoo.adapters("llama")["dora"], tmp_path / "dora")
    arguments = ["generate", zoo.model("llama"), "--engine", "cpu", "--prompt", "Hello", "--max-tokens", 5]
    arguments += ["--adapter", f"dora={folder}", "--adapter-dir", tmp_path, "--num-gpu-blocks-override", 8]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    (expected,) = tiny_llm.generate("Hello", SamplingParams(max_tokens=5, temperature=0), "dora")
    assert result.stdout_bytes.decode() == expected.text + "\n"
