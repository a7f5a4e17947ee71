import pytest

from tests.support.serving import KEY, running_server


@pytest.fixture(scope="session")
def adapter_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="session")
def server(tiny_llm, adapter_dir):
    """A real server on the shared ranks, in this process, so that tests can see what it holds."""
    with running_server(tiny_llm, api_key=KEY, loadable=adapter_dir) as served:
        yield served
