"""Asks SmolLM2 on 2 ranks the same questions with and without an adapter, in one batch.

python examples/demo.py ADAPTER_FOLDER, where train_adapter.py wrote the folder.
"""

import sys

import torch

from tp_runtime import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "What is the largest planet?"]

if len(sys.argv) != 2:
    sys.exit(__doc__)
gpus = torch.cuda.device_count()
print(f"Found {gpus} GPUs, so the 2 ranks run on {'GPUs' if gpus >= 2 else 'the CPU'}.")
with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", tensor_parallel_size=2, engine="cuda" if gpus >= 2 else "cpu") as llm:
    for rank in llm.ranks():
        print(f"rank {rank.rank}: pid {rank.pid} on {rank.device}, {rank.memory.weights / 1e6:.0f} MB of weights")
    llm.load_adapter("pirate", sys.argv[1])
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS for _ in range(2)]
    answers = llm.chat(chats, SamplingParams(max_tokens=40, temperature=0), adapters=[None, "pirate"] * len(QUESTIONS))
for question, base, pirate in zip(QUESTIONS, answers[::2], answers[1::2], strict=True):
    print(f"\n{question}\n  base:   {base.text}\n  pirate: {pirate.text}")
