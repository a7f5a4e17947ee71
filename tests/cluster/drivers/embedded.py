"""embedded.py MODEL twice|forever: a user's script, with nothing set for Ray."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tp_runtime import LLM, SamplingParams

model, mode = sys.argv[1:]
params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
if mode == "twice":
    environment = dict(os.environ)
    with LLM(model, 2) as llm:
        first = llm.generate([1], params)
    with ThreadPoolExecutor(1) as pool:  # this one outlives the thread that made it, is never closed, and loses a rank
        llm = pool.submit(LLM, model).result()
    os.kill(llm.ranks()[0].pid, 9)
    assert llm.generate([1], params)[0].token_ids == first[0].token_ids
    assert os.environ["HOME"] == environment["HOME"]
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
else:
    llm = LLM(model)
    print(os.getpid(), flush=True)
    while True:
        llm.generate([1], params)
