"""The cluster of a Kubernetes Job in Indexed mode, found without asking the API server."""

import socket

from instep.base.errors import InputError
from instep.cluster.resolvers import ClusterResolver, number_in
from instep.cluster.spec import DEFAULT_PORT, ClusterSpec

_COUNT = "Set it in the pod's env to the Job's completions, or to 1 if each pod is to train by itself."


class IndexedJobClusterResolver(ClusterResolver):
    """One worker for each pod. Pod N has the name JOB-N, under the subdomain of a headless Service."""

    origin = "a Kubernetes indexed job"
    task_type = "worker"

    def __init__(self) -> None:
        index = number_in("JOB_COMPLETION_INDEX", "Give the Job completionMode: Indexed.")
        count = number_in(
            "WORLD_SIZE", f"Kubernetes does not tell a pod of an indexed job how many there are. {_COUNT}"
        )
        self.task_id, self._cluster = 0, ClusterSpec({})
        if count == 1:
            return
        if index >= count:
            raise InputError(f"JOB_COMPLETION_INDEX is {index}, and WORLD_SIZE is {count}. {_COUNT}")
        name, _, domain = socket.getfqdn().partition(".")
        if not name.endswith(f"-{index}") or not domain:
            raise InputError(
                f'This pod is called "{socket.getfqdn()}", not JOB-{index}.SUBDOMAIN, so the others cannot be found. '
                "Set the pod's subdomain to the name of a headless Service, and use neither hostname nor hostNetwork."
            )
        job, port = name.removesuffix(f"-{index}"), number_in("MASTER_PORT", "Unset it.", DEFAULT_PORT)
        self.task_id = index
        self._cluster = ClusterSpec({"worker": [f"{job}-{pod}.{domain}:{port}" for pod in range(count)]})

    def cluster_spec(self) -> ClusterSpec:
        return self._cluster
