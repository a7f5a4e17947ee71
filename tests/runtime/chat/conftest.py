import pytest

from tests.support.templates import write_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("markers"))


@pytest.fixture(scope="session", params=["marker tokens", "spelled markers"])
def either_tokenizer(request, tokenizer, tmp_path_factory):
    spelled = request.param == "spelled markers"
    return write_tokenizer(tmp_path_factory.mktemp("bytes"), marker_tokens=False) if spelled else tokenizer
