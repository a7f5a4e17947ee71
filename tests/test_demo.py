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
