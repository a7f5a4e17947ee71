# For a running Ray cluster that does not have tp-runtime installed. From the repository's root:
#   ray job submit --address http://HEAD:8265 --runtime-env cluster/runtime-env.yaml -- \
#     python job.py HuggingFaceTB/SmolLM2-135M-Instruct -tp 2 --prompt Hello
# `python -m tp_runtime ...` in place of `python job.py ...` runs any command of the CLI.
working_dir: cluster
py_modules:
  - tp_runtime
  - workers/tp_workers
  - plugins/tp_plugins
excludes:
  - __pycache__

# The package's dependencies, except Ray itself. Leave this out where the nodes have them.
pip:
  - huggingface-hub
  - jinja2
  - llguidance>=1.9
  - msgspec>=0.19
  - numpy
  - protobuf
  - psutil
  - pyzmq>=26
  - regex
  - rich
  - safetensors
  - sentencepiece
  - torch>=2.11
  - transformers>=5.24
  - typer
  # The `cuda` extra, for GPU nodes.
  - triton>=3.6
  - cupy-cuda13x>=14
  - cuda-python

config:
  setup_timeout_seconds: 1800
