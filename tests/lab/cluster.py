"""etcd, an API server and, if asked for, a controller manager and real kubelets."""

import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from tests.lab.images import BUSYBOX, write_images
from tests.lab.sandbox import ADDRESS, Sandbox, own_cgroups, poll, remove_cgroups, sandbox, why_no_sandbox

PROGRAMS = (
    Path(os.environ.get("MUSTER_TEST_ENVS", "~/.cache/muster/envs")).expanduser().parent / "kubernetes/bin"
)
DEPLOY = Path(__file__).resolve().parents[2] / "deploy/kubernetes"
GPU = "nvidia.com/gpu"
_PATH = f"{PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin"
_SERVER = f"https://{ADDRESS}:6443"


def missing() -> str | None:
    """What this machine lacks, if it cannot run the cluster."""
    if not (PROGRAMS / "kubelet").exists():
        return "Kubernetes: run scripts/install-kubernetes"
    for program in ("containerd", "runc", "etcd", "ip", "openssl", str(BUSYBOX), "/usr/lib/cni/bridge"):
        if not shutil.which(program, path=_PATH):
            return f"{program}: see scripts/install-kubernetes"
    return why_no_sandbox()


class Lab:
    def __init__(self, folder: Path, inside: Sandbox, api_flags: tuple[str, ...]) -> None:
        self.folder, self.inside, self._api_flags = folder, inside, api_flags
        self._make_keys()
        token = secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self.kubeconfig = self._write_kubeconfig("kubeconfig", token)
        inside.start("etcd", "etcd", "--data-dir=etcd")
        self.start_api_server()

    def kubectl(self, *arguments: object, stdin: str | None = None, check: bool = True) -> str:
        command = [str(PROGRAMS / "kubectl"), f"--kubeconfig={self.kubeconfig}", *map(str, arguments)]
        done = subprocess.run(
            command, input=stdin, env={"HOME": str(self.folder)}, capture_output=True, text=True, timeout=180
        )
        assert not (check and done.returncode), f"kubectl {arguments}: {done.stderr}"
        return done.stdout

    def get(self, *arguments: object) -> Any:
        """None if there is no such object."""
        return json.loads(self.kubectl("get", *arguments, "--ignore-not-found", "--output=json") or "null")

    def apply(self, *objects: object) -> None:
        self.kubectl("apply", "--filename=-", stdin="\n".join(map(json.dumps, objects)))

    def agent_kubeconfig(self) -> Path:
        """Installs what deploy/kubernetes has for the agent to use, and signs in as its service account."""
        self.kubectl("apply", *(f"--filename={DEPLOY / name}.yaml" for name in ("crds", "rbac")))
        self.kubectl("wait", "crd", "--all", "--for=condition=Established")
        token = self.kubectl("create", "token", "muster-agent", "--namespace=muster-system", "--duration=24h")
        return self._write_kubeconfig("agent-kubeconfig", token.strip())

    def start_api_server(self) -> None:
        self._api_server = self.inside.start(
            "apiserver",
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={ADDRESS}",
            *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            f"--service-account-issuer={_SERVER}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--kubelet-preferred-address-types=InternalIP",
            *self._api_flags,
        )
        poll(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", "the API server")

    def kill_api_server(self) -> None:
        for process in psutil.Process(self._api_server.pid).children():
            process.kill()
        self._api_server.wait()

    def start_nodes(self, count: int, gpus: int, cgroups: list[Path]) -> None:
        write_images(self.folder / "images.tar")
        self.inside.start(
            "controllers",
            *(
                "kube-controller-manager",
                "--kubeconfig=kubeconfig",
                "--leader-elect=false",
                "--secure-port=0",
            ),
            *("--service-account-private-key-file=accounts.key", "--root-ca-file=tls.crt"),
            *("--node-monitor-period=1s", "--node-monitor-grace-period=15s"),
            f"--flex-volume-plugin-dir={self.folder}/flex",
        )
        names = [f"node{number}" for number in range(1, count + 1)]
        for number, name in enumerate(names, start=1):
            self.inside.start(name, "bash", Path(__file__).with_name("node.sh"), number, count, *cgroups)
        poll(lambda: all(self.get("node", name) for name in names), "the nodes to join")
        capacity = json.dumps({"status": {"capacity": {GPU: str(gpus)}}})
        self.kubectl("patch", "node", *names, "--subresource=status", f"--patch={capacity}")
        poll(lambda: all(GPU in node["status"]["allocatable"] for node in self.get("nodes")["items"]), "GPUs")
        self.await_nodes()

    def await_nodes(self) -> None:
        self.kubectl("wait", "node", "--all", "--for=condition=Ready", "--timeout=120s")
        poll(
            lambda: not any(node["spec"].get("taints") for node in self.get("nodes")["items"]), "taints to go"
        )

    def set_cable(self, node: str, *, plugged: bool) -> None:
        subprocess.run(
            ["ip", "link", "set", node, "up" if plugged else "down"], env={"PATH": _PATH}, check=True
        )

    def _make_keys(self) -> None:
        for command in (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab "
            f"-addext subjectAltName=IP:{ADDRESS} -keyout tls.key -out tls.crt",
            "ecparam -name prime256v1 -genkey -noout -out accounts.key",
        ):
            subprocess.run(["openssl", *command.split()], cwd=self.folder, check=True, capture_output=True)

    def _write_kubeconfig(self, name: str, token: str) -> Path:
        cluster = {"server": _SERVER, "certificate-authority": str(self.folder / "tls.crt")}
        config = {
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "user", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "user"}}],
        }
        (self.folder / name).write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        return self.folder / name


@contextmanager
def laboratory(folder: Path, *api_flags: str, nodes: int = 0, gpus: int = 0) -> Iterator[Lab]:
    """`gpus` are only numbers in each node's status, but the kubelets enforce them."""
    cgroups = [group / f"muster-{folder.name}-{os.getpid()}" for group in own_cgroups()]
    with ExitStack() as stack:
        stack.callback(remove_cgroups, cgroups)
        lab = Lab(folder, stack.enter_context(sandbox(folder, _PATH)), api_flags)
        if nodes:
            lab.start_nodes(nodes, gpus, cgroups)
        yield lab
