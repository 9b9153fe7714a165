"""`ray start`, without what reaches beyond the cluster. deploy/ray_cluster.sh runs it.

Even with the dashboard and the usage statistics off, Ray starts the dashboard's server, which asks the clouds'
metadata addresses where it runs and reports that statistics are off. Ray also finds its own address by the route to
a public DNS server, even when it is given one. It has no switch for either.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from unittest import mock

LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def quiet_ray(own_address: str) -> Iterator[None]:
    """For starting a node. With the loopback address, Ray listens on no other."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from ray._private import node, services

    if own_address == LOOPBACK:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, Ray's processes then keep to it.
    with (
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(services, "node_ip_address_from_perspective", return_value=own_address),
    ):
        yield


if __name__ == "__main__":
    address, *options = sys.argv[1:]
    with quiet_ray(address):
        from ray.scripts.scripts import start

        start.main([f"--node-ip-address={address}", "--disable-usage-stats", *options], "ray start")
