"""A chat template cannot take the driver's time or memory."""

import psutil
import pytest

from tests.support.models import byte_tokenizer
from tp_runtime import RequestError
from tp_runtime.tokenizer import sandbox
from tp_runtime.tokenizer.sandbox import MAX_MESSAGES, render_template, trusting

TOKENIZER = byte_tokenizer()
CHAT = [{"role": "user", "content": "héllo \ud83d", "name": None}]
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(autouse=True, scope="module")
def _model_is_open():
    with trusting(TOKENIZER.chat_template):
        yield


def test_another_process_renders_what_transformers_does():
    template = "{{ eos_token }}{{ messages }}{{ tools | tojson }}{{ add_generation_prompt }}{{ depth + 1 }}"
    given = dict(tools=[{"b": 1.5, "a": [None, True]}], add_generation_prompt=True, depth=2**70)
    expected = TOKENIZER.apply_chat_template(CHAT, chat_template=template, tokenize=False, **given)
    assert render_template(TOKENIZER, template, CHAT, **given) == expected


@pytest.mark.parametrize(
    "template, words",
    [
        (ENDLESS, "more than 0.2 s"),
        ("{{ 9 ** (9 ** 9) }}", "more than 0.2 s"),
        ("{{ messages[0].role.ljust(10 ** 9) }}", "512 MiB of memory"),
        ("{{ raise_exception('no system role') }}", "refused the conversation: no system role"),
    ],
)
def test_a_template_that_fails_costs_only_its_own_request(monkeypatch, template, words):
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=words):
        patch.setattr(sandbox, "_MAX_SECONDS", 0.2)
        render_template(TOKENIZER, template, CHAT)
    assert render_template(TOKENIZER, "{{ messages[0].role }}", CHAT) == "user"


def test_too_much_text_stays_out_of_the_driver():
    with pytest.raises(RequestError, match="more than 32 MiB of text"):
        render_template(TOKENIZER, "{{ messages[0].role * 9000000 }}", CHAT)


def test_a_renderer_that_has_grown_serves_nobody_else():
    render_template(TOKENIZER, "a", CHAT)
    before = len(sandbox._renderers._idle)
    with pytest.raises(RequestError):
        render_template(TOKENIZER, "{{ messages[0].role * 30000000 }}", CHAT)
    assert len(sandbox._renderers._idle) == before - 1


def test_only_a_short_chat_on_the_models_template_is_rendered_in_the_driver(monkeypatch):
    jobs, render = [], sandbox._renderers.render
    monkeypatch.setattr(sandbox._renderers, "render", lambda job: jobs.append(job) or render(job))
    for count, elsewhere in [(10, 0), (2000, 1)]:
        expected = TOKENIZER.apply_chat_template(CHAT * count, tokenize=False)
        assert render_template(TOKENIZER, TOKENIZER.chat_template, CHAT * count) == expected
        assert len(jobs) == elsewhere
    with pytest.raises(RequestError, match=f"200000 messages, and the limit is {MAX_MESSAGES}"):
        render_template(TOKENIZER, TOKENIZER.chat_template, CHAT * 200_000)
    assert len(jobs) == 1


def test_renderers_that_were_killed_are_replaced():
    render_template(TOKENIZER, "a", CHAT)
    process, _ = sandbox._renderers._parent
    for child in psutil.Process(process.pid).children():
        child.kill()
        child.wait()
    process.kill()
    process.wait()
    assert render_template(TOKENIZER, "b", CHAT) == "b"
