import re
from pathlib import Path

import tp_plugins


def test_the_plugin_of_the_documentation_passes_its_own_test(kernel_device, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
    contract, kernels, test = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (folder := tmp_path / "squared_relu").mkdir()
    (folder / "__init__.py").write_text(contract)
    (folder / "kernels.py").write_text(kernels)
    monkeypatch.setattr(tp_plugins, "__path__", [*tp_plugins.__path__, str(tmp_path)])
    exec(f"from tp_plugins.squared_relu import SquaredRelu\n{test}", names := {})
    names["test_squared_relu"](kernel_device)
