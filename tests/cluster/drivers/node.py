"""node.py ADDRESS CPUS: one more node of a Ray cluster on this machine, started as `ray.cluster_utils` starts one."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

parameters = RayParams(
    gcs_address=sys.argv[1], num_cpus=int(sys.argv[2]), num_gpus=0, object_store_memory=100 << 20, node_manager_port=0,
    min_worker_port=0, max_worker_port=0, include_log_monitor=False, dashboard_agent_listen_port=None,
)  # fmt: skip
node = Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
print(node.node_id, flush=True)
signal.pause()
