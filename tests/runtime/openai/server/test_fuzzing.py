"""Schemathesis, with the server's own schema. TP_FUZZ_EXAMPLES lengthens the run."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from tests.support.serving import KEY

EXAMPLES = int(os.environ.get("TP_FUZZ_EXAMPLES", 25))
USABLE = {
    "/v1/completions": dict(model="dora", prompt="a", max_tokens=2),
    "/v1/chat/completions": dict(model="base", messages=[{"role": "user", "content": "a"}], max_completion_tokens=2),
    "/v1/responses": dict(model="base", input="a", max_output_tokens=2),
}


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())


def fuzz(server, operation, mode):
    statuses = []

    @settings(
        max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    @given(operation.as_strategy(generation_mode=mode))
    def send(case):
        """Few random bodies reach the ranks, so the field that is refused is mended and the body sent again."""
        usable = USABLE.get(operation.path) if isinstance(case.body, dict) else None
        if usable:
            case.body |= {name: value for name, value in usable.items() if name.startswith("max_")}
        while True:
            response = case.call(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"})
            assert response.status_code < 500 and '"server_error"' not in response.text, case.body
            statuses.append(response.status_code)
            if not usable or response.status_code == 200:
                return
            param = (response.json()["error"]["param"] or "").partition("[")[0]
            mended = usable | {name: value for name, value in case.body.items() if name != param}
            if mended == case.body:
                return
            case.body = mended

    send()
    return statuses


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.value)
def test_schemathesis_finds_no_500(server, schema, mode):
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == 15
    for operation in operations:
        if mode == schemathesis.GenerationMode.POSITIVE:
            statuses = fuzz(server, operation, mode)
            assert 200 in statuses or operation.path not in USABLE
        elif operation.method == "post":
            assert 400 in fuzz(server, operation, mode)
    assert server.http.get("/health").status_code == 200
