import re
import subprocess
import sys

import msgspec
import pytest
import typer
from typer.testing import CliRunner

import tp_runtime
from tp_runtime.cli import app
from tp_runtime.cli.flags import PYTHON_ONLY, with_flag_names
from tp_runtime.options import Options
from tp_runtime.quantizer import Job

COMMANDS = typer.main.get_command(app).commands


def printed(*arguments):
    result = CliRunner().invoke(app, arguments, terminal_width=78)  # what Click makes of 80 columns
    assert result.exit_code == 0
    return result.stdout


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "tp_runtime", "serve", "-h"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "--port" in done.stdout and "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "numpy", "fastapi"}


def test_version():
    assert printed("--version") == f"tp-runtime {tp_runtime.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_flags_are_whole_at_80_columns(name):
    text = printed(name, "-h")
    flags = {flag for param in COMMANDS[name].params for flag in (*param.opts, *param.secondary_opts) if flag[0] == "-"}
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)) == flags | {"-h", "--help"}
    assert max(map(len, text.splitlines())) <= 80
    assert "..." not in printed("-h").partition("Commands:")[2]


def test_every_option_is_a_flag_that_shows_its_default():
    entries = {
        entry.split()[0]: " ".join(entry.split())
        for entry in re.split(r"\n  (?:-\w+, )?(?=--)", printed("serve", "-h"))
    }
    for field in msgspec.structs.fields(Options):
        if field.name in PYTHON_ONLY:
            continue
        entry = entries["--" + field.name.replace("_", "-")]
        if field.default:
            assert f"[default: {'on' if field.default is True else field.default}]" in entry
        else:
            assert "[default: " in entry or field.name in ("share_gpus", "adapter_dir")


def test_quantize_has_the_quantisers_defaults():
    defaults = {param.name: param.default for param in COMMANDS["quantize"].params if not param.required}
    assert defaults == {name: getattr(Job, name) for name in defaults} != {}


@pytest.mark.parametrize(
    ("python", "command_line"),
    [
        ("lower tensor_parallel_size, or pass share_gpus=True", "lower --tensor-parallel-size, or pass --share-gpus"),
        ("use engine='cpu' for the cpu engine", "use --engine cpu for the cpu engine"),
        ("within placement_timeout=60 s: a lower max_loras.", "within --placement-timeout 60 s: a lower --max-loras."),
        ("adapter_dir='a/max_loras' is not a folder", "--adapter-dir 'a/max_loras' is not a folder"),
        ("temperature must be a number", "--temperature must be a number"),
        ("not in FP8; set quantization to fp8", "not in FP8; set --quantization to fp8"),
        ("pass this folder to load_adapter", "pass this folder to --adapter"),
        ("no folder /adapter_dir/x, max_loras.json or 'top_k'", None),
        ("quantization_config has a dtype that the launcher refuses", None),
        ("rank 0 failed: Traceback\n  f(max_loras=2)", None),
    ],
)
def test_messages_name_flags(python, command_line):
    assert with_flag_names(python) == (command_line or python)
