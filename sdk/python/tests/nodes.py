"""Three Ray nodes on this machine, for the tests and the benchmark."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from offline import check


@contextmanager
def three_nodes(cpus: int) -> Iterator[Any]:
    check()
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(prefix="ray-") as top:
        os.environ.update(HOME=top, RAY_TMPDIR=top, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        each = {"num_cpus": cpus, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20, "memory": 4 << 30}
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        nodes = Cluster(True, head_node_args=each | {"include_dashboard": False, "_system_config": quick})
        nodes.workers = [nodes.add_node(**each) for _ in range(2)]
        ray.init(address=nodes.address, _node_ip_address="127.0.0.1")
        try:
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
