"""Deploys the OpenAI server on Ray Serve, streams an adapter's answer from it, and removes it.

python examples/ray_serve.py MODEL ADAPTER_FOLDER cuda|cpu, on a node of a running Ray cluster. It needs `openai`.
"""

import os
import sys

import openai
import ray
from ray import serve

from tp_runtime.ray.serve import build_openai_app


def main(model, adapter, engine):
    ray.init("auto", ignore_reinit_error=True)
    arguments = {
        "model": model,
        "adapters": {"mine": os.path.abspath(adapter)},
        "engine": engine,
        "deployment_config": {"autoscaling_config": {"min_replicas": 1, "max_replicas": 4}},
    }
    serve.run(build_openai_app(arguments), name="example", route_prefix="/example")
    key = os.environ.get("TP_RUNTIME_API_KEY", "none")
    with openai.OpenAI(base_url="http://127.0.0.1:8000/example/v1", api_key=key) as client:
        stream = client.completions.create(model="mine", prompt="Hello", max_tokens=8, temperature=0, stream=True)
        print("mine:", repr("".join(chunk.choices[0].text for chunk in stream)))
    serve.delete("example")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
