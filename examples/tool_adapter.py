"""Trains a small LoRA adapter that teaches SmolLM2 to call a tool, and then runs a round of call, result and answer.

python examples/tool_adapter.py OUTPUT_FOLDER
"""

import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tp_runtime import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2's own template has no tools. The adapter is saved with this one, from which tp-runtime learns its format.
TEMPLATE = """\
{% for tool in tools or [] %}
Tool: {{ tool.function.name }}({{ tool.function.parameters.properties | join(", ") }})
{% endfor %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
QUESTIONS = ["What is {} times {}?", "Multiply {} by {}.", "How much is {} * {}?"]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def conversation(a: int, b: int) -> list[dict]:
    return [
        {"role": "user", "content": random.choice(QUESTIONS).format(a, b)},
        {"role": "assistant", "tool_calls": [{"function": {"name": "multiply", "arguments": {"a": a, "b": b}}}]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


def train(output: str, steps: int = 16) -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, chat_template=TEMPLATE)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False), config)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    for step in range(steps):
        messages = conversation(random.randrange(2, 999), random.randrange(2, 99))
        ids = tokenizer.apply_chat_template(messages, [multiply], return_tensors="pt").input_ids
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1} of {steps}: loss {loss.item():.2f}", file=sys.stderr)
    model.save_pretrained(output)
    Path(output, "chat_template.jinja").write_text(TEMPLATE)


def run(adapter: str, question: str = "What is 317 times 46?") -> None:
    messages, params = [{"role": "user", "content": question}], SamplingParams(max_tokens=64, temperature=0)
    with LLM(MODEL, max_model_len=256) as llm:
        llm.load_adapter("calculator", adapter)
        (reply,) = llm.chat(messages, params, "calculator", tools=[multiply])
        messages.append({"role": "assistant", "content": reply.content, "tool_calls": reply.tool_calls})
        for call in reply.tool_calls:
            result = multiply(**call["function"]["arguments"])
            print(call["function"], "->", result)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
        print(llm.chat(messages, params, "calculator", tools=[multiply])[0].content)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)  # on a busy machine, threads that spin for each other make this five times slower
    train(sys.argv[1])
    run(sys.argv[1])
