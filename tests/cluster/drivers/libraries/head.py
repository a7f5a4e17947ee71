"""head.py: a Ray head with room for many ranks and with logical GPUs, whose workers are forked and so start quickly."""

import os
import signal
from unittest import mock

import ray
from ray._private.node import Node

from tests.support.forkserver import forked_workers

PRELOADED = [
    "transformers.utils.type_validators",
    "transformers.configuration_utils",
    "tp_runtime.openai.server.app",
    "tp_runtime.ray.data",
    "tp_runtime.ray.serve",
    "tests.support.serve_on_loopback",
]

os.environ["CUDA_VISIBLE_DEVICES"] = "100,101,102,103"  # no machine has these
unused = dict.fromkeys(["start_api_server", "start_monitor", "start_log_monitor"], mock.DEFAULT)
minimal_agent = mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError)
with forked_workers(*PRELOADED), mock.patch.multiple(Node, **unused), minimal_agent:
    address = ray.init("local", num_cpus=12, num_gpus=4, object_store_memory=200 << 20).address_info["gcs_address"]
    ray.get(ray.remote(lambda: None).remote())  # the first worker waits for the imports
    print(address, flush=True)
    signal.pause()
