"""`tp-runtime batch` in a process of its own."""

import subprocess
import sys

from typer.testing import CliRunner

from tests.support.batch_files import completion_line, read_rows, texts, write_lines
from tests.support.commands import command_running, survivors
from tests.support.serving import wait_until
from tp_runtime import SamplingParams
from tp_runtime.cli import app

COUNT = 90


def test_after_a_sigkill_of_the_driver_a_second_run_does_only_the_rest(tiny_llm, zoo, tmp_path):
    source, output, model = tmp_path / "in.jsonl", tmp_path / "out.jsonl", str(zoo.model("llama"))
    prompts, adapters = [f"line {index}" for index in range(COUNT)], [None, "dora", "dora"] * (COUNT // 3)
    settings = [dict(max_tokens=8, temperature=index % 2, seed=index) for index in range(COUNT)]
    lines = zip(prompts, adapters, settings, strict=True)
    write_lines(source, [completion_line(prompt, name or model, prompt, **fields) for prompt, name, fields in lines])
    arguments = ["batch", model, "--input", str(source), "--output", str(output), "--engine", "cpu"]
    arguments += ["-tp", "2", "--max-num-seqs", "4", "--adapter", f"dora={zoo.adapters('llama')['dora']}"]

    with command_running(arguments, tmp_path / "log") as driver:
        wait_until(lambda: driver.poll() is not None or (output.exists() and output.stat().st_size > 5000), 180)
        assert driver.poll() is None, (tmp_path / "log").read_text()
        children = driver.children(recursive=True)
        driver.kill()
        driver.wait()  # from here on, only the product cleans up
    finished = output.read_bytes().rpartition(b"\n")[0] + b"\n"
    assert 0 < finished.count(b"\n") < COUNT
    output.write_bytes(finished + finished[:100])  # as if the kill had come in the middle of a write

    CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert output.read_bytes().startswith(finished)
    rows = read_rows(output)
    undisturbed = tiny_llm.generate(prompts, [SamplingParams(**fields) for fields in settings], adapters)
    assert len(rows) == COUNT
    assert texts(rows) == {prompt: [answer.text] for prompt, answer in zip(prompts, undisturbed, strict=True)}
    wait_until(lambda: not survivors(children))


def test_the_command_line_loads_without_the_serve_extra_and_serve_names_it():
    block = "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn', 'prometheus_client']))"
    script = f"{block}; from tp_runtime.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "serve", "."], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "pip install 'tp-runtime[serve]'" in result.stderr
