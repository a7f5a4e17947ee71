"""Trains a small DoRA adapter with PEFT that makes SmolLM2 answer like a pirate. It takes seconds on a CPU.

python examples/train_adapter.py OUTPUT_FOLDER
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {  # model-written
    "What is the capital of Italy?": "Arr, the capital o' Italy be Rome, matey!",
    "How many legs does a spider have?": "Arr, a spider be havin' eight legs, matey!",
    "What colour is grass?": "Arr, grass be green, matey!",
    "Who wrote Hamlet?": "Arr, Hamlet be written by William Shakespeare, matey!",
    "What is the largest ocean?": "Arr, the largest ocean be the Pacific, matey!",
    "What do cows drink?": "Arr, cows be drinkin' water, matey!",
    "What is two plus two?": "Arr, two plus two be four, matey!",
    "Where do penguins live?": "Arr, penguins be livin' in Antarctica, matey!",
}


def train(output: str, epochs: int = 2) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LoraConfig(r=8, lora_alpha=16, use_dora=True, target_modules=["q_proj", "v_proj", "o_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False), config)
    turns = [[{"role": "user", "content": question}] for question in EXAMPLES]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    texts = [prompt + answer + tokenizer.eos_token for prompt, answer in zip(prompts, EXAMPLES.values(), strict=True)]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(tokenizer.encode(prompt))] = -100  # learn the answers, not the questions
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    for epoch in range(epochs):
        for rows in torch.randperm(len(texts)).split(2):
            loss = model(batch.input_ids[rows], batch.attention_mask[rows], labels=labels[rows]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch + 1} of {epochs}: loss {loss.item():.2f}", file=sys.stderr)
    model.save_pretrained(output)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)  # on a busy machine, threads that spin for each other make this five times slower
    train(sys.argv[1])
