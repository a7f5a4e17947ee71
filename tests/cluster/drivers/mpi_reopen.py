"""mpi_reopen.py MODEL ADAPTER ENGINE: opens two LLMs in turn under MPI, and prints what rank 0 held of its device."""

import gc
import json
import sys

import torch

from tp_runtime import LLM, SamplingParams

model, adapter, engine = sys.argv[1:]


def held():
    if engine != "cpu":
        return torch.cuda.memory_reserved()
    storages = [found.untyped_storage() for found in gc.get_objects() if type(found) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


runs = []
for _ in range(2):
    with LLM(model, launcher="mpi", engine=engine, max_model_len=128, gpu_memory_utilization=0.3, max_loras=1) as llm:
        llm.load_adapter("tenant", adapter)
        (answer,) = llm.generate([1, 2, 3], SamplingParams(max_tokens=4, temperature=0, ignore_eos=True), "tenant")
        while_open = held()
    runs.append(dict(tokens=answer.token_ids, open=while_open, closed=held()))
print(json.dumps(runs))
