"""Real TensorFlow: the handler's TensorFlow signature, and the server."""

import json
import socket
import sys

import pytest

from muster_runtime import latest_checkpoint
from muster_runtime.tensorflow import Server, ServerError
from tests.runtime.harness import SCRIPTS, exit_codes
from tests.support.needs import framework_python

pytestmark = pytest.mark.usefixtures("metadata")


def tf_config(cluster, role, index):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})}


def test_the_tensorflow_signature_works_from_tf_config_alone(job):
    def launch(wait_at):
        cluster = {"worker": [f"127.0.0.1:{job.hold_port()}" for _ in range(2)]}
        command = [framework_python("tensorflow"), SCRIPTS / "tensorflow_trainer.py", job.checkpoints]
        return [
            job.spawn([*command, step], tf_config(cluster, "worker", i)) for i, step in enumerate(wait_at)
        ]

    first = launch(wait_at=[-1, 5])
    first[1].await_event("waiting")
    first[1].signal()
    first[1].proceed()
    assert exit_codes(first) == [42, 42], first[0].errors
    saved = latest_checkpoint(job.checkpoints)
    assert sorted(path.name for path in saved.directory.iterdir()) == [
        "ckpt.data-00000-of-00001",
        "ckpt.index",
    ]

    weight = 1
    for step in range(12):
        weight = 3 * weight + 2 * step
    for worker in launch(wait_at=[-1, -1]):
        assert worker.await_event("done") == {"event": "done", "weight": weight, "examples": 24}
        assert worker.steps("ready") == [saved.step]


def test_stopping_a_server_releases_join_and_frees_its_port(job):
    user = job.spawn(
        [framework_python("tensorflow"), SCRIPTS / "tensorflow_server_user.py", job.hold_port()], {}
    )
    assert user.wait(240) == 0, user.errors


def test_a_signalled_parameter_server_stays_until_the_chief_has_saved(job):
    python = framework_python("tensorflow")
    port = job.hold_port()
    cluster = {"chief": [f"127.0.0.1:{job.hold_port()}"], "ps": [f"127.0.0.1:{port}"]}
    chief_env, ps_env = ({**env, "MUSTER_TRAINERS": "1"} for env in job.new_attempt(2))
    ps = job.spawn([python, "-m", "muster_runtime.tensorflow"], {**ps_env, **tf_config(cluster, "ps", 0)})
    command = [python, SCRIPTS / "tensorflow_chief.py", job.checkpoints]
    chief = job.spawn(command, {**chief_env, **tf_config(cluster, "chief", 0)})
    assert chief.await_event("waiting")["device"].startswith("/job:ps")

    ps.signal()
    chief.signal()
    chief.await_report("notice")
    chief.proceed()
    assert exit_codes([chief, ps]) == [42, 0], chief.errors
    assert latest_checkpoint(job.checkpoints).step == 4
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({}, "TF_CONFIG is not set"),
        ({"TF_CONFIG": "{"}, "TF_CONFIG must be JSON"),
        (tf_config({"worker": {"3": "127.0.0.1:1"}, "ps": None}, "worker", 1), "no address for worker 1"),
    ],
)
def test_the_command_says_what_is_wrong_with_tf_config(job, env, complaint):
    server = job.spawn([sys.executable, "-m", "muster_runtime.tensorflow"], env)
    assert server.wait() == 1
    assert complaint in server.errors


def test_a_server_whose_process_dies_says_so(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    server = Server(b"")
    for action in (server.start, server.join):
        with pytest.raises(ServerError, match="died"):
            action()


def test_stopping_before_the_start_releases_join():
    server = Server(b"")
    assert not server.join(timeout=0)
    server.close()
    assert server.join()
