# A Ray cluster on machines that you reach by SSH. Fill in `provider` and `auth`; then, from the repository's root:
#   ray up -y cluster/ray-cluster.yaml
#   ray submit cluster/ray-cluster.yaml cluster/job.py -- HuggingFaceTB/SmolLM2-135M-Instruct -tp 2 --prompt Hello
# For a cloud, take `provider`, `auth` and the node types from Ray's example for it, and keep the rest.
cluster_name: tp-runtime

provider:
  type: local
  head_ip: YOUR_HEAD_NODE # needs no GPU
  worker_ips: []

auth:
  ssh_user: YOUR_USER
  # ssh_private_key: ~/.ssh/id_ed25519

# `ray submit` uploads only the script, so every node installs the package from this checkout.
file_mounts:
  ~/tp-runtime/pyproject.toml: pyproject.toml
  ~/tp-runtime/README.md: README.md
  ~/tp-runtime/LICENSE: LICENSE
  ~/tp-runtime/tp_runtime: tp_runtime
  ~/tp-runtime/workers: workers
  ~/tp-runtime/plugins: plugins
rsync_exclude:
  - "**/__pycache__"

# Each node needs the same Python, 3.11 or later, as python3. GPU nodes also need a driver for CUDA 13
# and, for Triton, a C compiler and Python's headers.
setup_commands:
  - test -x ~/tp-runtime-env/bin/python || python3 -m venv ~/tp-runtime-env
  - grep -qs tp-runtime-env ~/.bashrc || echo 'export PATH=~/tp-runtime-env/bin:$PATH' >> ~/.bashrc
  - ~/tp-runtime-env/bin/python -m pip install --quiet "$HOME/tp-runtime$(nvidia-smi -L >/dev/null 2>&1 && echo '[cuda]')"

# Ray 2.61 and later turn on token authentication, and `ray up` copies your token to every node.
# It also sets OMP_NUM_THREADS=1 for these commands, which the ranks would inherit and obey.
head_start_ray_commands:
  - ray stop
  - env -u OMP_NUM_THREADS ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - env -u OMP_NUM_THREADS ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
