import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_demos_adapter_is_plain_to_see(ray_session, tmp_path, monkeypatch, capsys):
    runpy.run_path(EXAMPLES / "train_adapter.py")["train"](tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo.py", str(tmp_path)])
    runpy.run_path(EXAMPLES / "demo.py")
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert "base:   The capital of France is Paris." in lines
    assert [line.startswith("pirate: Arr") for line in lines if line.startswith("pirate:")] == [True, True]


def test_an_adapter_learns_to_call_a_tool(ray_session, tmp_path, capsys):
    example = runpy.run_path(EXAMPLES / "tool_adapter.py")
    example["train"](tmp_path)
    example["run"](tmp_path)
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "{'name': 'multiply', 'arguments': {'a': 317, 'b': 46}} -> 14582",
        "It is 14582.",
    ]
