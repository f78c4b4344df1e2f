"""The example manifests, on the real frameworks. Each rank finds the line only by hearing from the others."""

import os
import re
import signal

import psutil
import pytest
import yaml

from jobs.spec.documents import walk
from tests.support import needs
from tests.support.manifests import manifest, role
from tests.support.waiting import wait_until

EXAMPLES = needs.REPOSITORY / "examples" / "kubeflow"
# TensorFlow would ask a cloud's metadata host where it runs, and others would look up host names.
STAY_ON_THIS_MACHINE = {
    "GCE_METADATA_IP": "127.0.0.1:9",
    "RES_OPTIONS": "attempts:0",
    "GRPC_DNS_RESOLVER": "native",
}
FIT = re.compile(r"rank (\d) of (\d): y = 3\.000x \+ 1\.000")


def submit(cluster, example, environment, command=None):
    """Submits an example as it is, but for a PATH that leads to its framework."""
    path = os.pathsep.join([str(needs.framework_python(environment).parent), os.environ["PATH"]])
    variables = {"PATH": path, **STAY_ON_THIS_MACHINE}
    document = yaml.safe_load((EXAMPLES / f"{example}.yaml").read_text())
    holders = [
        value for path, value in walk(document) if path[-2:] in (("containers", "0"), ("spec", "trainer"))
    ]
    for holder in {id(holder): holder for holder in holders}.values():
        holder["env"] = [*holder.get("env", ()), *({"name": k, "value": v} for k, v in variables.items())]
        if command:
            holder["command"] = command
    done = cluster.cli("submit", "-", "--on-host", "--upload", EXAMPLES, input=yaml.safe_dump(document))
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def assert_every_rank_found_the_line(cluster, job, size, **filters):
    cluster.await_state(job, "succeeded", timeout=240)
    logs = cluster.await_log(job, "rank ", count=size, **filters)
    assert sorted(FIT.findall(logs)) == [(str(rank), str(size)) for rank in range(size)], logs


@pytest.mark.parametrize(
    ("example", "environment"),
    [
        ("mxjob", "mxnet"),
        ("tfjob", "tensorflow"),
        ("pytorchjob", "torch"),
        ("pytorchjob-elastic", "torch"),
        pytest.param("trainjob", "torch", marks=pytest.mark.thorough),
        ("jaxjob", "jax"),
        ("xgboostjob", "xgboost"),
    ],
)
def test_an_example_trains(cluster, example, environment):
    job = submit(cluster, example, environment)
    assert_every_rank_found_the_line(cluster, job, 2)
    assert cluster.outcomes(job) == ["succeeded"]


def test_open_mpi_trains(cluster):
    needs.program("mpirun")
    assert_every_rank_found_the_line(cluster, submit(cluster, "mpijob", "mpi"), 4)


def process_of(cluster, job, its_role):
    wanted = {"MUSTER_JOB": str(job), "MUSTER_ROLE": its_role}
    for process in psutil.process_iter(["environ"]):
        env = process.info["environ"] or {}
        if env.items() >= wanted.items() and env["MUSTER_OUTPUT_DIR"].startswith(str(cluster.home)):
            return process
    return None


def test_killing_an_mxnet_server_restarts_the_gang_instead_of_hanging_it(cluster):
    endless_at_first = '[ "$MUSTER_ATTEMPT" = 1 ] && export STEPS=100000000; exec python fit_mxnet.py'
    job = submit(cluster, "mxjob", "mxnet", command=endless_at_first)
    cluster.await_log(job, "training", count=2)
    wait_until(lambda: process_of(cluster, job, "server"), "the server").send_signal(signal.SIGKILL)
    assert_every_rank_found_the_line(cluster, job, 2, attempt=2)
    first, _ = cluster.client.attempts(job)
    assert (first["outcome"], first["first_failure"]["role"]) == ("failed", "server")


ASYNCHRONOUS = """
import json, os
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
config = json.loads(os.environ["TF_CONFIG"])
role, index = config["task"]["type"], config["task"]["index"]
server = tf.train.Server(config["cluster"], job_name=role, task_index=index)
if role == "ps":
    server.join()
here = f"/job:worker/task:{index}"
with tf.device(tf.train.replica_device_setter(cluster=config["cluster"], worker_device=here)):
    total = tf.Variable(0.0)
    add = total.assign_add(tf.placeholder_with_default(1.0, ()))
with tf.Session(server.target, config=tf.ConfigProto(device_filters=["/job:ps", here])) as session:
    session.run(total.initializer)
    print(len(config["cluster"]["worker"]), "places,", [session.run(add) for _ in range(5)][-1], "steps")
"""


@pytest.mark.thorough
def test_a_dragon_job_trains_with_fewer_workers_than_its_tf_config_lists(cluster):
    env = [{"name": name, "value": value} for name, value in STAY_ON_THIS_MACHINE.items()]
    trainer = role(command=[str(needs.framework_python("tensorflow")), "-c", ASYNCHRONOUS], env=env)
    bounds = {"min-instances": 1, "max-instances": 3}
    document = manifest("TFJob", {"PS": trainer, "Worker": trainer}, suspend=True, **bounds)
    job = cluster.client.submit(document, on_host=True)["id"]
    cluster.client.scale(job, 1)
    cluster.client.resume(job)
    cluster.await_state(job, "succeeded", timeout=240)
    assert "3 places, 5.0 steps" in cluster.logs(job)
