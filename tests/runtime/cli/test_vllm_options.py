"""vLLM's options that we do not have."""

import pytest
from typer.testing import CliRunner

from tp_runtime import LLM, ConfigError
from tp_runtime.cli import app
from tp_runtime.cli.flags import with_flag_names
from tp_runtime.options import Options
from tp_runtime.vllm_options import _NOT_NEEDED, _REPLACED


@pytest.mark.parametrize("name", ["enable_lora", "enforce_eager"])
def test_an_option_that_is_not_needed_says_so(zoo, name):
    with pytest.raises(ConfigError, match=f"^vLLM's {name} is not needed here") as caught:
        LLM(zoo.model("llama"), **{name: True})
    assert "did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    "flag, said",
    [
        ("--enable-lora", "vLLM's --enable-lora is not needed here"),
        ("--no-enforce-eager", "vLLM's --no-enforce-eager is not needed here"),
        ("--lora-modules=a=b", "give each adapter a name with --adapter"),
        ("--max-cpu-loras", "with --adapter-host-bytes"),
    ],
)
def test_a_flag_says_what_to_do(flag, said):
    error = CliRunner().invoke(app, ["serve", "model", flag]).exception
    assert isinstance(error, ConfigError) and said in with_flag_names(str(error))


def test_other_mistakes_still_get_a_suggestion():
    assert "--max-loras" in CliRunner().invoke(app, ["serve", "model", "--max-lora", "2"]).output
    assert not {*_NOT_NEEDED, *_REPLACED} & set(Options.__struct_fields__)
