"""Fractions of a GPU. KubeShare makes the pod, from a SharePod that names the node and the shared device."""

import hashlib

from muster.agent.drivers.kubernetes.api import Api, Json, collection, tolerating
from muster.agent.drivers.kubernetes.pod import Pod
from muster.protocol import Container

API_VERSION = "kubeshare.nthu/v1"
DEVICE_ID = "kubeshare/GPUID"
_OURS = "muster"


def create_share_pod(api: Api, namespace: str, pod: Json, container: Container, device_memory: int) -> None:
    share = container.gpu_milli / 1000
    annotations = {
        "kubeshare/gpu_limit": "1.0",
        **pod["metadata"]["annotations"],
        "kubeshare/gpu_request": str(share),
        "kubeshare/gpu_mem": str(container.gpu_memory or int(device_memory * share)),
        DEVICE_ID: _OURS + hashlib.sha256(container.devices[0].encode()).hexdigest()[:10],
    }
    metadata = pod["metadata"] | {"annotations": annotations, "finalizers": []}
    share_pod = pod | {"apiVersion": API_VERSION, "kind": "SharePod", "metadata": metadata}
    with tolerating(409):
        api.create(collection(namespace, "sharepods", API_VERSION), share_pod)


def delete_share_pod(api: Api, namespace: str, name: str) -> None:
    """Leaves its pod, which is then ours to stop, and will not be made again."""
    api.delete(f"{collection(namespace, 'sharepods', API_VERSION)}/{name}", propagationPolicy="Orphan")


def holds_our_device(pod: Pod) -> bool:
    """KubeShare takes a whole GPU from Kubernetes with a pod of its own. Muster has counted that GPU."""
    return pod.label(DEVICE_ID).startswith(_OURS)
