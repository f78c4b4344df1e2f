"""What is in deploy/kubernetes."""

from tests.lab.cluster import DEPLOY
from tests.support.kubernetes import NAMESPACE

AGENT = "--as=system:serviceaccount:muster-system:muster-agent"


def test_the_agents_deployment_meets_the_restricted_pod_security_standard(cluster):
    cluster.lab.kubectl("label", "namespace", "muster-system", "pod-security.kubernetes.io/warn=restricted")
    accepted = cluster.lab.kubectl(
        "apply", f"--filename={DEPLOY}/agent.yaml", "--dry-run=server", "--warnings-as-errors"
    )
    assert "deployment.apps/muster-agent created" in accepted


def test_the_agent_can_read_no_secret_and_make_no_pod_outside_its_namespace(cluster):
    def can(*words):
        return cluster.lab.kubectl("auth", "can-i", *words, AGENT, check=False).startswith("yes")

    assert can("create", "pods", f"--namespace={NAMESPACE}")
    assert not can("create", "pods", "--namespace=default")
    assert not any(can(verb, "secrets", f"--namespace={NAMESPACE}") for verb in ("get", "list", "watch"))
    assert not can("patch", "nodes")
