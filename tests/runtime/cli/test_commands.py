import json
import subprocess
import sys

from typer.testing import CliRunner

from tp_runtime.benchmarking import workloads
from tp_runtime.cli import app


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "tp_runtime", *map(str, arguments)], capture_output=True, text=True)


def test_an_error_is_one_line_with_no_traceback(tmp_path):
    done = command("generate", tmp_path / "absent", "--prompt", "Hi")
    assert (done.returncode, done.stdout, done.stderr) == (1, "", f"error: there is no folder {tmp_path}/absent\n")


def test_doctor_names_the_engine():
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0
    assert {"torch", "ray", "engine"} <= {line.split()[0] for line in result.stdout.splitlines()}


def test_bench_prints_a_row_for_each_kind(ray_session, zoo, monkeypatch):
    monkeypatch.setitem(workloads.WORKLOADS, "chat", workloads.Workload(4, 10, 3))
    arguments = ["bench", str(zoo.model("llama")), "--engine", "cpu", "--load-format", "dummy", "--workload", "chat"]
    for name, changes in (("rollout", {"samples": 2}), ("live", {"rate": 100})):
        monkeypatch.setitem(workloads.WORKLOADS, name, workloads.Workload(4, 10, 3, temperature=1, **changes))
        arguments += ["--workload", name]
    result = CliRunner().invoke(app, [*arguments, "--num-adapters", "3", "--kind", "dora", "--kind", "none"])
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["kind"], row["adapters"]) for row in rows] == [
        ("dora", 3),
        ("dora", 1),
        ("dora", 3),
        *[("none", 0)] * 3,
    ]
    assert 0 < rows[2]["first_token_ms"]["median"] <= rows[2]["first_token_ms"]["p99"]
    assert all(row["tokens_per_second"] > 0 for row in rows)
