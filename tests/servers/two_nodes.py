"""A Ray cluster of two nodes on loopback. It prints its address, and obeys "remove" and "add" on its input."""

import os
import sys
import tempfile

from instep.base.adapters.ray_runtime import private_settings

from ray.cluster_utils import Cluster

NODE = {"num_cpus": int(sys.argv[1]), "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 10**8}
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}

with private_settings(), tempfile.TemporaryDirectory(dir="/tmp") as folder:
    os.environ["RAY_TMPDIR"] = folder
    os.mkdir(f"{folder}/ray")  # Ray notes the address there.
    head = {**NODE, "temp_dir": folder, "include_dashboard": False, "_system_config": QUICK}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    second = cluster.add_node(**NODE)
    print("address", cluster.address, flush=True)
    for line in sys.stdin:
        second = cluster.add_node(**NODE) if line == "add\n" else cluster.remove_node(second, allow_graceful=False)
        print("done", flush=True)
    cluster.shutdown()
