"""Real chat templates, which the trl package ships, and replies in their formats with no model."""

import importlib.util
import json
from pathlib import Path

from tests.support.models import byte_tokenizer
from tp_runtime import SamplingParams
from tp_runtime.chat.conversation import ChatOptions, ToolUse
from tp_runtime.chat.prompt import ChatPrompt
from tp_runtime.core.request import EngineCoreOutput, Request
from tp_runtime.frontend.output_processor import OutputProcessor
from tp_runtime.outputs import join_parts
from tp_runtime.tokenizer import Tokenizer
from tp_runtime.tokenizer.sandbox import trusting

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")  # importing trl takes seconds
ENDS = ["</s>", "<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|end_of_text|>"]
# As in the real vocabularies, where only Qwen's and OLMo's markers are not special tokens.
_ADDED = "<think> </think> <tool_call> </tool_call> <function_calls> </function_calls>"
_SPECIAL = """<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|python_tag|> <|eom_id|> <|tool_call|> <|channel>
<channel|> <|tool_call> <tool_call|> <|"|> [TOOL_CALLS] [ARGS] [THINK] [/THINK] <|im_start|>"""

# Two that trl lacks, cut down to how they treat tools: Mistral's up to Nemo and Ministral, and Granite 3's.
_OTHERS = {
    "mistral_list": """{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}
{{- (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]</s>
{%- elif m.role == "assistant" %}{{ m.content }}</s>{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}""",
    "granite": """{% if tools %}To use {{ tools | tojson }}, write <|tool_call|> and a JSON list.{% endif %}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}<|end_of_text|>{% endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}""",
}

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name or postcode."},
                "days": {"type": "integer", "description": "How many."},
                "hourly": {"type": "boolean", "description": "In detail."},
                "hours": {"type": "array", "items": {"type": "integer"}, "description": "Which."},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object", "properties": {}}}}


def template(name):
    return _OTHERS.get(name) or (FOLDER / f"{name}.jinja").read_text()


def names(*patterns):
    return sorted({path.stem for pattern in patterns for path in FOLDER.glob(f"{pattern}.jinja")})


def write_tokenizer(folder, marker_tokens=True, **settings):
    """One token a byte. Without `marker_tokens`, the markers are spelled in those."""
    inner = byte_tokenizer()
    inner.add_tokens(ENDS + _SPECIAL.split() * marker_tokens, special_tokens=True)
    inner.add_tokens(_ADDED.split() * marker_tokens)
    inner.bos_token = "</s>"
    inner.save_pretrained(folder)
    path = Path(folder, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return Tokenizer(Path(folder))


class Chat:
    """A chat request as the engine would make it, whose reply the test supplies."""

    def __init__(self, tokenizer, source, messages=QUESTION, tools=None, params=None, parser=None, **options):
        tool_use = ToolUse.of(tools, options.pop("tool_choice", "auto"), options.pop("parallel", True))
        with trusting(source):  # which saves a process
            prompt = ChatPrompt(tokenizer, source, messages, ChatOptions(tool_use, **options), parser)
            self.params = prompt.sampling_params(params or SamplingParams())
            self.make_parser = prompt.parser_factory(self.params)
        self.tokenizer, self.prompt = tokenizer, prompt.text
        self.end_ids = frozenset(map(tokenizer.control_token_id, ENDS))

    def reply(self, written, streaming=True):
        """The completion, if the model writes this text or these tokens."""
        ids = self.tokenizer.encode(written, special=False) if isinstance(written, str) else written
        request, parts = Request([65], self.params, None, 1 + len(ids)), []
        request.make_parser = self.make_parser
        processor = OutputProcessor(request, self.tokenizer, streaming, parts.append, abort=lambda requests: None)
        for count, token in enumerate(ids, 1):
            reason = "stop" if token in self.end_ids else "length" if count == len(ids) else None
            processor(EngineCoreOutput(request, token, 0.0, finish_reason=reason))
        assert not isinstance(parts[-1], Exception), parts[-1]
        return join_parts(parts)


def parsed(reply):
    return reply.reasoning or None, reply.content, [call["function"] for call in reply.tool_calls]
