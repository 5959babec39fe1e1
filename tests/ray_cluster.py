"""Two Ray nodes on loopback. `python ray_cluster.py` prints their address, and ends with its input."""

import os
import secrets
import sys

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, keeps Ray on loopback and from seeking its own address
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),  # or Ray writes one under ~
}

if __name__ == "__main__":
    os.environ.update(PRIVATE)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, this server asks cloud metadata addresses where it runs.
    assert Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    # A stated count of TPUs keeps Ray from looking them up at such an address.
    node = dict(num_cpus=1, resources={"TPU": 0}, node_ip_address="127.0.0.1", include_dashboard=False)
    cluster = Cluster()
    try:
        cluster.add_node(no_monitor=True, include_log_monitor=False, **node)
        cluster.add_node(**node)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
