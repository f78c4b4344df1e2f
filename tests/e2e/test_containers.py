"""The container driver, on a real Podman."""

import json
import shutil
import signal

import psutil
import pytest

from muster.transport import ApiError
from tests.lab import podman as lab
from tests.lab.images import GREETER, PLAIN
from tests.support.containers import (
    LOCKSTEP,
    PYTHON_MOUNTS,
    WRAPPED_LOCKSTEP,
    ContainerCluster,
    await_steps,
    check_working_folders,
    finish,
    notice_passed_the_shell,
)
from tests.support.waiting import wait_until

PYTHON = {"mounts": PYTHON_MOUNTS}


class PodmanCluster(ContainerCluster):
    def __init__(self, folder, podman):
        super().__init__(folder)
        self.podman, self.agent_process = podman, None

    def start_agent(self):
        flags = ["--nodes", 2, "--gpus", 1, "--cpus", 8, "--shared", self.store, "--containers", "podman"]
        self.agent_process = self.agent("host", *flags, prefix=self.podman.prefix)

    def containers(self):
        return self.podman.run("ps", "--all", "--quiet").split()


@pytest.fixture(scope="module")
def _joined(tmp_path_factory):
    if lacking := lab.missing():
        pytest.skip(f"needs {lacking}")
    with lab.podman() as podman, PodmanCluster(tmp_path_factory.mktemp("podman"), podman) as cluster:
        cluster.up("--nodes", 0).start_agent()
        yield cluster


@pytest.fixture
def cluster(_joined):
    _joined.grant()
    yield _joined
    _joined.cancel_everything()
    wait_until(lambda: not _joined.containers(), "every container to be removed")
    assert "Traceback" not in _joined.output("up") + _joined.output("host")


def test_a_gang_is_preempted_and_adopted_and_repeats_no_step(cluster, tmp_path):
    shutil.copy(LOCKSTEP, tmp_path)
    job = cluster.run(WRAPPED_LOCKSTEP, 2, 1, PYTHON, checkpoints=True, code=cluster.upload(tmp_path))
    await_steps(cluster, job, attempt=1)
    cluster.client.preempt(job)
    await_steps(cluster, job, attempt=2)

    containers = cluster.containers()
    cluster.agent_process.kill()
    cluster.agent_process.wait()
    cluster.start_agent()
    assert cluster.containers() == containers

    finish(cluster, job)
    assert cluster.outcomes(job) == ["preempted", "succeeded"]
    assert notice_passed_the_shell(cluster, job, attempt=1)
    assert cluster.client.preemptions(job=job)[0]["lost_steps"] == 0


def test_a_container_has_its_limits_mounts_and_variables(cluster, tmp_path):
    (tmp_path / "rows").write_text("42\n")
    role = {
        "resources": {"cpu": "500m", "memory": "64Mi"},
        "shared_memory": "80Mi",
        "mounts": [{"host_path": str(tmp_path), "path": "/data", "read_only": True}],
        "env": {"TEXT": "it's\n$HOME `id`", "CONTAINERS_CONF": "/must/not/steer/podman"},
        "workdir": "/data",
    }
    command = 'cat rows; touch rows; echo "$TEXT $FROM_SETUP $PYTHONPATH"; df -k /dev/shm; sleep 600'
    with pytest.raises(ApiError, match=f"needs the right host-path-ro:{tmp_path}"):
        cluster.run(command, role=role)
    cluster.grant(f"host-path:{tmp_path.parent}/*")
    job = cluster.run(command, role=role, setup="export FROM_SETUP=yes", required_paths=["/data/rows"])

    logs = cluster.await_log(job, " 81920 ")
    assert logs.startswith(
        "42\ntouch: rows: Read-only file system\n"
        "it's\n$HOME `id` yes /muster/kit/runtime.zip:/from/the/image\n"
    )
    (inspected,) = json.loads(cluster.podman.run("inspect", *cluster.containers()))
    assert (inspected["HostConfig"]["NanoCpus"], inspected["HostConfig"]["Memory"]) == (5 * 10**8, 64 << 20)

    greedy = cluster.run("head -c 300m /dev/zero | tail", role={"resources": {"memory": "30Mi"}})
    assert "out of memory" in cluster.await_state(greedy, "failed")["reason"]


def test_an_image_brings_its_entrypoint_and_a_role_without_one_is_a_process(cluster):
    jobs = {
        cluster.run(None, role={"image": GREETER}): "hello world from rank 0\ndone\n",
        cluster.run(
            None, role={"image": GREETER, "args": ["$(MUSTER_ROLE)"]}
        ): "hello worker from rank 0\ndone\n",
        cluster.submit("test -e /muster/kit || echo on the host"): "on the host\n",
    }
    for job, output in jobs.items():
        cluster.await_state(job, "succeeded")
        assert cluster.logs(job) == output


def test_run_takes_an_image_in_place_of_the_callers_environment(cluster, tmp_path):
    (tmp_path / "notes").write_text("uploaded\n")
    done = cluster.cli("run", "--image", PLAIN, "--", "sh", "-c", "pwd; cat notes", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "/muster/code\nuploaded\n"), done.stderr


def test_a_container_that_cannot_start_ends_its_job_with_the_cause(cluster):
    cluster.grant("host-path:/absent")
    causes = {
        cluster.run("true", role={"image": "localhost/No:Such:Name"}): "cannot pull localhost/No:Such:Name",
        cluster.run(
            "true", role={"mounts": [{"host_path": "/absent", "path": "/a"}]}
        ): "/absent, which it mounts",
        cluster.run(["absent"]): "exited with code 127",
        cluster.run("true", required_paths=["/data"]): "/data does not exist here",
    }
    for job, cause in causes.items():
        assert cause in cluster.await_state(job, "failed")["reason"]
    with pytest.raises(ApiError, match="only Kubernetes can honour this"):
        cluster.run("true", role={"env_from": [{"config_map": "settings"}]})


def test_a_container_that_ignores_its_notice_is_killed_and_a_hung_one_leaves_its_stacks(cluster):
    deaf = cluster.run(
        "trap 'echo heard' TERM; echo up; while :; do sleep 0.1; done", termination={"grace": 5}
    )
    script = "import time\ndef stuck_here(): time.sleep(600)\nstuck_here()"
    hung = cluster.run(["python", "-c", script], role=PYTHON, silence_timeout=5)
    cluster.await_log(deaf, "up")
    cluster.client.cancel(deaf)

    cluster.await_state(deaf, "cancelled")
    assert cluster.logs(deaf).startswith("up\nheard\n")
    assert cluster.client.attempts(deaf)[0]["replicas"][0]["exit_code"] == 137
    wait_until(lambda: "hung" in cluster.outcomes(hung), "it to be found hung")
    assert "in stuck_here" in cluster.logs(hung, attempt=1)


def test_a_container_does_not_outlive_its_supervisor(cluster):
    job = cluster.run("echo up; [ $MUSTER_ATTEMPT = 2 ] || sleep 600")
    cluster.await_log(job, "up")
    (inspected,) = json.loads(cluster.podman.run("inspect", *cluster.containers()))
    parents = psutil.Process(inspected["State"]["Pid"]).parents()
    next(parent for parent in parents if parent.name() == "muster-replica").send_signal(signal.SIGKILL)

    cluster.await_state(job, "succeeded")
    assert cluster.outcomes(job) == ["node_lost", "succeeded"]
    assert not cluster.containers()


def test_a_job_with_checkpoints_keeps_its_working_folder(cluster, tmp_path):
    check_working_folders(cluster, tmp_path)


def test_a_container_cannot_swap_the_folders_that_its_agent_uses(cluster):
    job = cluster.run("cd $MUSTER_CHECKPOINT_DIR/..; rm -rf work .work; true", checkpoints=True)
    cluster.await_state(job, "succeeded")
    kept = cluster.output_folder(job).parent
    assert all((kept / name).is_dir() for name in ("work", ".work/hosts", ".work/turn", ".work/setup"))
