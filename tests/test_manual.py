"""The manual's examples run, and its commands, options, paths and links exist.

test_install.py runs the README's program, and the tests of the plugins and of the toolkit run their pages'.
"""

import dataclasses
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from tests.support.serving import KEY, running_server
from tp_runtime import Completion, SamplingParams
from tp_runtime.cli import app
from tp_runtime.options import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
on_cpu_ranks = pytest.mark.skipif(torch.cuda.is_available(), reason="the examples would take up to four GPUs")


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_shell(script):
    """Bash runs the script up to its last command, `tp-runtime`, which runs in this process on the shared Ray."""
    stand_in = 'tp-runtime() { printf "%s\\n" "$@"; }\n'
    arguments = subprocess.run(["bash", "-ec", stand_in + script], capture_output=True, text=True, check=True).stdout
    result = CliRunner().invoke(app, arguments.splitlines(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def after_the_demo(ray_session, zoo, tmp_path, monkeypatch):
    """A working folder in which the examples' model and adapter are the tiny ones."""
    for name, folder in ((MODEL, zoo.model("llama")), ("build/pirate", zoo.adapters("llama")["dora"])):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)


@on_cpu_ranks
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("api.md", r"-\d+\.\d+\n$"),
        ("adapters.md", r"name='pirate', kind='dora'.*tier='gpu', pinned=True"),
        ("vllm.md", r"^(Aye|Nay)\n$"),
        ("speculative-decoding.md", r"^24 tokens in \d+ steps\n$"),
        ("structured-outputs.md", r"^\{'city': .*, 'capital': (True|False)\}\n$"),
        ("training.md", r"^(1 \[.*\] \[-.*\]\n){4}(2 .*\n){4}$"),
        ("clusters.md", r"^0 .* cpu \d+\n1 .*\n2 .*\n3 .*\n$"),
        ("architecture.md", r"engine core.*\nranks \[\(\d+, 'cpu'\), \(\d+, 'cpu'\)\]"),
    ],
    ids=lambda value: value if value.endswith(".md") else "",
)
def test_the_first_program(after_the_demo, capsys, page, printed):
    exec(examples(page, "python")[0], {})
    assert re.search(printed, capsys.readouterr().out)


@on_cpu_ranks
@pytest.mark.parametrize("page", ["api.md", "models.md", "quantisation.md"])
def test_the_first_generate_command(after_the_demo, page):
    assert run_shell(examples(page, "sh")[0]).strip()


@on_cpu_ranks
def test_the_batch_job(after_the_demo):
    run_shell(examples("batch.md", "sh")[0])
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert {row["custom_id"]: row["response"]["status_code"] for row in rows} == {"q1": 200, "q2": 200}


@on_cpu_ranks
def test_an_engine_folder_is_built_and_brought_up_to_date(after_the_demo):
    build, _, update = examples("engines.md", "sh")
    run_shell(build)
    manifest = Path("build/engine/engine_manifest.json")
    built = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(built | {"toolchain": built["toolchain"] | {"lowering": "older"}}))
    run_shell(update)
    assert json.loads(manifest.read_text())["toolchain"] == built["toolchain"]


def test_the_servers_client(tiny_llm, monkeypatch):
    monkeypatch.setenv("TP_RUNTIME_API_KEY", KEY)
    with running_server(tiny_llm, api_key=KEY) as served:
        program = examples("serving.md", "python")[0].replace("http://127.0.0.1:8000", served.url)
        exec(program.replace('"pirate"', '"dora"'), names := {})
        names["client"].close()
    assert names["reply"].model == "dora" and names["reply"].usage.completion_tokens > 0


@each_page
def test_commands_parse(page):
    commands = typer.main.get_command(app).commands
    for script in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in re.findall(r"(?:^| )tp-runtime (.*)", script, re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            commands[name].make_context(name, arguments)


@each_page
def test_links_and_paths_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    paths = re.findall(r"[`\s]((?:tp_runtime|workers|plugins|tests|benchmarks|cluster|docs|examples)/[\w./-]*)", text)
    assert [path for path in paths if "squared_relu" not in path and not (ROOT / path.rstrip(".")).exists()] == []


def test_the_api_page_names_every_option_and_field():
    names = [*Options.__struct_fields__]
    names += [field.name for kind in (SamplingParams, Completion) for field in dataclasses.fields(kind)]
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in names if not name.startswith("_") and f"`{name}`" not in text] == []


def test_the_tree_lists_the_folders_that_exist():
    (tree,) = re.findall(r"```\n(tp_runtime/.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    listed = set()
    for indent, name in re.findall(r"^( *)(\S+)", tree, re.MULTILINE):
        if not indent:
            package = ROOT / name
        listed.add(package / name if indent else package)
    assert [folder for folder in listed if not folder.is_dir()] == []
    for package in ("tp_runtime", "workers/tp_workers"):
        folders = {path.parent for path in (ROOT / package).glob("*/__init__.py")}
        assert folders <= listed | {folder.parent for folder in listed}


def test_the_example_model_is_the_real_one():
    (example,) = examples("../CONTRIBUTING.md", "python")
    assert example in (ROOT / "tp_runtime/models/qwen2.py").read_text()
