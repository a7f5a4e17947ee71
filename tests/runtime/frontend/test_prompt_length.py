"""A prompt that cannot fit is refused before it is tokenised whole."""

import pytest

from tests.support.models import byte_tokenizer
from tp_runtime import RequestError
from tp_runtime.frontend.prompt_length import check_length
from tp_runtime.tokenizer import Tokenizer

CONTEXT = 32768
LONG_TOKEN = "<" + "=" * 60 + ">"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    theirs, folder = byte_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    theirs.add_tokens([LONG_TOKEN])
    theirs.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.mark.parametrize("unit, count", [("word ", 1_400_000), ("word ", 400_000), ("字", 100_000), ("\ud83d", 10**6)])
def test_a_huge_prompt_costs_no_more_than_two_that_fit(tokenizer, monkeypatch, unit, count):
    sizes, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, special: sizes.append(len(text.encode())) or encode(text))
    with pytest.raises(RequestError, match=f"{len(unit) * count} characters, more than fit in max_model_len=32768"):
        check_length(tokenizer, unit * count, CONTEXT)
    assert sum(sizes) <= 2 * CONTEXT


def test_a_prompt_of_long_tokens_that_just_fits_passes(tokenizer):
    text = LONG_TOKEN * 4096
    assert len(tokenizer.encode(text)) == 4096
    check_length(tokenizer, text, 4096)
