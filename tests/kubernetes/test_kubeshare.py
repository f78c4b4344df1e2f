"""KubeShare needs real GPUs, so the test plays its device manager, which makes a pod of each SharePod."""

import pytest

from tests.support.kubernetes import foreign_pod
from tests.support.waiting import wait_until

SCHEMA = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "sharepods.kubeshare.nthu"},
    "spec": {
        "group": "kubeshare.nthu",
        "scope": "Namespaced",
        "names": {"kind": "SharePod", "plural": "sharepods"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": SCHEMA}],
    },
}


@pytest.fixture
def sharing(cluster):
    cluster.lab.apply(CRD)
    cluster.lab.kubectl("wait", "crd/sharepods.kubeshare.nthu", "--for=condition=Established")
    cluster.kill_agent()
    cluster.start_agent("--kubeshare")
    yield cluster
    cluster.lab.kubectl("delete", "pod/vgpu", "--ignore-not-found")
    cluster.kill_agent()
    cluster.start_agent()


def test_fractions_of_a_gpu_become_sharepods_on_one_device(sharing):
    job = sharing.run("echo $MUSTER_WORLD_SIZE", 2, gpu=0.5)
    shares = wait_until(lambda: len(found := sharing.objects("sharepods")) == 2 and found, "the SharePods")
    annotations = [share["metadata"]["annotations"] for share in shares]
    assert [each["kubeshare/gpu_request"] for each in annotations] == ["0.5", "0.5"]
    (device,) = {each["kubeshare/GPUID"] for each in annotations}
    (node,) = {share["spec"]["nodeName"] for share in shares}

    holder = foreign_pod("vgpu", node, gpus=1)
    holder["metadata"]["labels"] = {"kubeshare/GPUID": device}
    sharing.lab.apply(holder)
    for share in shares:
        metadata = {key: share["metadata"][key] for key in ("name", "namespace", "labels", "annotations")}
        sharing.lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": share["spec"]})

    sharing.await_state(job, "succeeded")
    assert sharing.logs(job, index=1) == "2\n"
    assert sharing.node(node)["foreign"]["gpu"] == 0
    # An orphaning deletion waits for the garbage collector, which finds a new kind within 30 s.
    wait_until(
        lambda: all("deletionTimestamp" in each["metadata"] for each in sharing.objects("sharepods")),
        "them to go",
    )
