"""Real Ray clusters on loopback. They take seconds to start, so share one among a file's tests."""

import contextlib
import logging
import os
import tempfile
from unittest import mock

from rankwise.comm.runtime.workers.ray.ray_runtime import private_cluster


@contextlib.contextmanager
def ray_cluster(*nodes, by_value=None):
    """Connects to a new cluster. Each node is `Cluster.add_node`'s keywords, the head's first.

    `by_value` is a test module whose classes and functions are given to Ray itself.
    """
    import ray
    from ray.cluster_utils import Cluster

    if by_value is not None:
        ray.cloudpickle.register_pickle_by_value(by_value)
    with (
        # Ray notes the running cluster in its folder, where other tests must not find it.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        # Workers that Ray starts ahead of need cost two cores more than they save.
        mock.patch.dict(os.environ, RAY_TMPDIR=folder, RAY_enable_worker_prestart="0"),
        private_cluster(),
    ):
        cluster = Cluster()
        try:
            add_node(cluster, **nodes[0])
            # Before there are others, or the driver may settle on any of them.
            ray.init(address=cluster.address, logging_level=logging.ERROR)
            for node in nodes[1:]:
                add_node(cluster, **node)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def add_node(cluster, **options):
    return cluster.add_node(**{"object_store_memory": 150 * 2**20, **options})
