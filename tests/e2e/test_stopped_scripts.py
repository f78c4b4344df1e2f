"""Scripts of several steps, stopped in each of them, judged by what they leave."""

from tests.support.waiting import wait_until

TRAIN = """
import os, time
from muster_runtime import WorkerPreemptionHandler

def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def save(folder):
    print("saving")
    await_file("may-save")

handler = WorkerPreemptionHandler(save=save, restore=print, checkpoint_every="never")
print("training")
while not os.path.exists("may-finish"):
    handler.run(time.sleep, 0.01)
handler.finish()
"""
EXPORT = """
import os, time
with open("model.bin", "w") as model:
    print("half", file=model, flush=True)
    print("exporting")
    time.sleep(600 if os.environ["MUSTER_ATTEMPT"] == "2" else 0)
    print("whole", file=model)
"""


def submit(cluster, folder, command, **fields):
    (folder / "train.py").write_text(TRAIN)
    (folder / "export.py").write_text(EXPORT)
    job = cluster.submit(command, checkpoints=True, workdir=str(folder), **fields)
    wait_until(lambda: any(each["step"] for each in cluster.client.attempts(job)), "its first steps")
    return job


def test_a_script_that_is_stopped_in_training_and_again_in_its_export_ends_whole(cluster, tmp_path):
    (tmp_path / "may-save").touch()
    job = submit(cluster, tmp_path, "python train.py; python export.py | tee export.log; echo done")
    dependant = cluster.submit(f"cat {tmp_path}/model.bin", after=[str(job)])
    cluster.client.preempt(job)
    cluster.await_log(job, "training", count=2)
    assert not (tmp_path / "model.bin").exists()

    (tmp_path / "may-finish").touch()
    cluster.await_log(job, "exporting")
    cluster.client.preempt(job)
    cluster.await_state(dependant, "succeeded")
    assert cluster.outcomes(job) == ["preempted", "preempted", "succeeded"]
    assert (cluster.logs(dependant), cluster.logs(job).count("done")) == ("half\nwhole\n", 1)


def test_a_first_save_may_outlast_the_grace(cluster, tmp_path):
    job = submit(cluster, tmp_path, "python train.py", termination={"grace": "3s"})
    deaf = cluster.submit("trap '' TERM; echo up; sleep 600", termination={"grace": "4s"})
    cluster.await_log(deaf, "up")
    cluster.client.suspend(job)
    cluster.await_log(job, "saving")
    cluster.client.cancel(deaf)
    cluster.await_state(deaf, "cancelled")  # so a longer grace than the saver's has passed

    (tmp_path / "may-save").touch()
    cluster.await_state(job, "suspended")
    (preemption,) = cluster.client.preemptions(job=job)
    assert (preemption["killed"], preemption["lost_steps"]) == (False, 0)
    assert preemption["saved_step"] > 0
