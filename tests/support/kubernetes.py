"""A real Muster whose only nodes are those of a real Kubernetes."""

import json
import shutil

from tests.lab.cluster import GPU
from tests.lab.images import PLAIN
from tests.support.cluster import MUSTER
from tests.support.containers import ContainerCluster
from tests.support.waiting import wait_until

NAMESPACE = "muster-jobs"


def foreign_pod(name, node, gpus):
    container = {
        "name": "main",
        "image": PLAIN,
        "command": ["sleep", "600"],
        "resources": {"limits": {GPU: gpus}},
    }
    spec = {"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [container]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default"},
        "spec": spec,
    }


class KubernetesCluster(ContainerCluster):
    def __init__(self, folder, lab):
        super().__init__(folder, KUBECONFIG=str(lab.agent_kubeconfig()))
        self.lab, self.agent_process = lab, None

    def join(self):
        self.up("--nodes", 0)
        (self.folder / "agent-token").write_text(self.client.create_token("lab", agent=True)["token"])
        self.client.map_namespace(NAMESPACE, token_name="lab", queue="default", owner="admin")
        (self.folder / "agent.log").touch()
        self.start_agent()
        return self

    def start_agent(self, *flags):
        joins = self.output("agent").count("Joined")
        command = [*MUSTER, "agent", "kubernetes", "--url", self.client.url, "--token-file", "agent-token"]
        process = self.agent_process = self.start(
            "agent",
            [
                *command,
                "--namespace",
                NAMESPACE,
                "--store",
                f"host-path:{self.store}",
                "--store-mount",
                self.store,
                *flags,
            ],
        )
        wait_until(
            lambda: self.output("agent").count("Joined") > joins or process.poll() is not None, "the agent"
        )
        assert process.poll() is None, self.output("agent")

    def kill_agent(self, *, with_its_state=False):
        self.agent_process.kill()
        self.agent_process.wait()
        if with_its_state:
            shutil.rmtree(self.home / "agents/kubernetes")

    def kubectl(self, *arguments, **options):
        return self.lab.kubectl(f"--namespace={NAMESPACE}", *arguments, **options)

    def objects(self, kind, *flags):
        return json.loads(self.kubectl("get", kind, "--output=json", *flags))["items"]

    def pods(self, job):
        return self.objects("pods", f"--selector=muster/job={job}")

    def nodes_of(self, job):
        return [replica["node"] for replica in self.client.attempts(job)[-1]["replicas"]]

    def leftovers(self):
        """Muster's Secrets, and its pods that still run or have a finalizer."""
        return [
            each["metadata"]["name"]
            for each in self.objects("pods,secrets")
            if each["metadata"].get("finalizers")
            or each["metadata"]["name"].startswith("muster-")
            or each.get("status", {}).get("phase") in ("Pending", "Running")
        ]
