"""Kubeflow's resources, applied with kubectl."""

import json
import sys
from pathlib import Path

from tests.lab.images import PLAIN
from tests.support.kubernetes import NAMESPACE
from tests.support.needs import REPOSITORY, framework_python
from tests.support.waiting import wait_until


def resource(kind, name, role_map, roles, **spec):
    metadata = {"name": name, "namespace": NAMESPACE}
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": kind,
        "metadata": metadata,
        "spec": {role_map: roles, **spec},
    }


def role(command, replicas=1, pod=None, **container):
    main = {"name": "main", "image": PLAIN, "command": ["sh", "-c", command], **container}
    return {"replicas": replicas, "template": {"spec": {"containers": [main], **(pod or {})}}}


def tfjob(name, command, pod=None, **spec):
    return resource("TFJob", name, "tfReplicaSpecs", {"Worker": role(command, pod=pod)}, **spec)


def await_condition(cluster, name, condition):
    """Returns the resource's status."""
    cluster.kubectl("wait", name, f"--for=condition={condition}", "--timeout=120s")
    return json.loads(cluster.kubectl("get", name, "--output=json"))["status"]


def jobs_named(cluster, name):
    return [job for job in cluster.client.jobs() if job["name"] == name]


def test_an_mxjob_trains_to_succeeded(cluster):
    python = framework_python("mxnet")
    folders = sorted({"/usr", sys.base_prefix, str(python.resolve().parents[1]), str(python.parents[1])})
    cluster.grant(*(f"host-path-ro:{folder}" for folder in folders))
    scripts = [
        f"--from-file={Path(REPOSITORY, 'examples/kubeflow', name)}" for name in ("fit_mxnet.py", "line.py")
    ]
    cluster.kubectl("create", "configmap", "scripts", *scripts)
    volumes = [{"name": f"host{n}", "hostPath": {"path": path}} for n, path in enumerate(folders)]
    mounts = [{"name": f"host{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(folders)]
    pod = {"volumes": [*volumes, {"name": "scripts", "configMap": {"name": "scripts"}}]}
    container = {
        "workingDir": "/scripts",
        "volumeMounts": [*mounts, {"name": "scripts", "mountPath": "/scripts"}],
    }
    command = f"{python} fit_mxnet.py"
    roles = {
        "Scheduler": role(command, pod=pod, **container),
        "Server": role(command, pod=pod, **container),
        "Worker": role(command, 2, pod, resources={"limits": {"nvidia.com/gpu": 2}}, **container),
    }
    cluster.lab.apply(resource("MXJob", "line", "mxReplicaSpecs", roles, jobMode="MXTrain"))

    status = await_condition(cluster, "mxjob/line", "Succeeded")
    (job,) = jobs_named(cluster, "line")
    assert (status["job"], status["replicaStatuses"]["Worker"]["succeeded"]) == (job["id"], 2)
    assert cluster.kubectl("get", "mxjob/line", "--no-headers").split()[:3] == [
        "line",
        "Succeeded",
        str(job["id"]),
    ]
    assert cluster.logs(job["id"]).count("y = 3.000x + 1.000") == 2
    assert "y = 3.000x" in cluster.kubectl("logs", "line-worker-1")

    cluster.kubectl("delete", "mxjob/line")
    wait_until(lambda: not cluster.pods(job["id"]), "its pods to go with it", timeout=120)


def test_a_tfjob_is_submitted_once_suspended_resumed_and_cancelled(cluster):
    def set_suspend(value):
        patch = json.dumps({"spec": {"runPolicy": {"suspend": value}}})
        cluster.kubectl("patch", "tfjob/long", "--type=merge", f"--patch={patch}")

    cluster.lab.apply(tfjob("long", "echo on $(hostname); sleep 600", runPolicy={"suspend": True}))
    job = await_condition(cluster, "tfjob/long", "Suspended")["job"]
    set_suspend(False)
    await_condition(cluster, "tfjob/long", "Running")
    set_suspend(True)
    await_condition(cluster, "tfjob/long", "Suspended")
    assert cluster.outcomes(job) == ["preempted"]
    set_suspend(False)
    wait_until(lambda: len(cluster.outcomes(job)) == 2, "it to resume")
    cluster.await_log(job, "on long-worker-0", attempt=2)

    cluster.kill_agent()
    cluster.kubectl("delete", "tfjob/long")
    cluster.start_agent()
    assert "TFJob muster-jobs/long was deleted" in cluster.await_state(job, "cancelled")["reason"]
    assert len(jobs_named(cluster, "long")) == 1


def test_a_resource_says_why_it_has_no_job(cluster):
    cluster.lab.apply(tfjob("nosy", "true", {"hostPID": True}))
    (failed,) = await_condition(cluster, "tfjob/nosy", "Failed")["conditions"]
    assert "needs the right host-pid, which queue default lacks" in failed["message"]

    assert cluster.cli("namespace", "unmap", cluster.client.namespaces()[0]["id"]).returncode == 0
    cluster.lab.apply(tfjob("early", "true", runPolicy={"ttlSecondsAfterFinished": 1}))
    (pending,) = await_condition(cluster, "tfjob/early", "Pending")["conditions"]
    assert "an admin must map namespace muster-jobs of token lab" in pending["message"]

    assert cluster.cli("namespace", "map", NAMESPACE, "--token", "lab", "--owner", "admin").returncode == 0
    (job,) = wait_until(lambda: jobs_named(cluster, "early"), "it to be submitted")
    cluster.await_state(job["id"], "succeeded")
    cluster.kubectl("wait", "tfjob/early", "--for=delete", "--timeout=60s")


def test_a_trainjob_takes_its_runtime_from_the_cluster(cluster):
    node = {"name": "node", "template": {"spec": {"template": role("echo from the runtime")["template"]}}}
    node["template"]["spec"]["template"]["spec"]["containers"][0]["name"] = "node"
    header = {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "metadata": {"name": "own", "namespace": NAMESPACE},
    }
    cluster.lab.apply(
        {**header, "kind": "TrainingRuntime", "spec": {"template": {"spec": {"replicatedJobs": [node]}}}},
        {**header, "kind": "TrainJob", "spec": {"runtimeRef": {"name": "own", "kind": "TrainingRuntime"}}},
    )
    assert cluster.logs(await_condition(cluster, "trainjob/own", "Complete")["job"]) == "from the runtime\n"
