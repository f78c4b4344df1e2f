"""What a job writes to relative paths, on separate agents that share only a store."""

import sys

import pytest

from tests.support.hosts import Hosts
from tests.support.waiting import wait_until

# Keeps its own place, as scripts for a requeueing scheduler do. It knows nothing of Muster.
COUNTER = """
import pathlib, signal, sys, time

place = pathlib.Path("state/count.txt")
count = int(place.read_text()) if place.exists() else 0
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
print(f"from {count} in {pathlib.Path.cwd()} with {open('rate.cfg').read()}", flush=True)
while True:
    count += 1
    time.sleep(0.01)
    if stopping:
        break
place.parent.mkdir(exist_ok=True)
place.write_text(str(count))
open("rate.cfg", "w").write("lowered")
print(f"until {count}", flush=True)
sys.exit(143)
"""
COUNTER_FILES = {"count.py": COUNTER, "rate.cfg": "high"}
# Starts an agent that keeps every working folder to itself, as release 0.1 did.
LOCAL_AGENT = """
import runpy, sys
from muster.protocol import Preparation

Preparation.on_store = property(lambda _: False, lambda *_: None)
del sys.argv[1:4]
runpy.run_module("muster", run_name="__main__")
"""


@pytest.fixture(scope="module")
def _joined(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts.join(2, "--gpus", 1)


@pytest.fixture
def hosts(_joined):
    yield _joined
    _joined.cancel_everything()
    assert not [name for name in ("up", *_joined.agents) if "Traceback" in _joined.output(name)]


def upload(hosts, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return hosts.client.upload(folder)


def counter(hosts, folder, files=COUNTER_FILES, **fields):
    code = upload(hosts, folder, files)
    job = hosts.submit([sys.executable, "count.py"], code=code, checkpoints=True, **fields)
    hosts.await_log(job, "from ")
    return job


def words_after(word, logs):
    return [line.split()[1:] for line in logs.splitlines() if line.startswith(word)]


def listed(hosts, job):
    outputs = hosts.client.outputs(job)
    assert not outputs["warnings"]
    return {file["path"].partition("/workdir/")[2]: file["path"] for file in outputs["results"]}


def test_a_moved_job_finds_its_files_at_the_same_path(hosts, tmp_path):
    job = counter(hosts, tmp_path / "code")
    left = hosts.move(job)
    logs = hosts.await_log(job, "from ", count=2)

    assert hosts.nodes_of(job) != [left]
    (first, second), [(saved,)] = words_after("from", logs), words_after("until", logs)
    assert (first[0], first[-1]) == ("0", "high")
    assert second == [saved, "in", first[2], "with", "lowered"]
    files = listed(hosts, job)
    assert files.keys() == {"rate.cfg", "state/count.txt"}
    hosts.client.fetch_output(job, files["state/count.txt"], tmp_path / "count")
    assert (tmp_path / "count").read_text() == saved


def test_hosts_take_turns_at_a_setup(hosts):
    setup = "mkdir busy; sleep 0.5; echo $MUSTER_NODE >> order; rmdir busy"
    job = hosts.submit("sort order", replicas=2, gpu=1, checkpoints=True, setup=setup)
    hosts.await_state(job, "succeeded")
    assert hosts.logs(job, index=0) == hosts.logs(job, index=1) == "host-0\nhost-1\n"


def test_a_job_goes_on_from_anothers_own_files_with_its_new_code(hosts, tmp_path):
    old = counter(hosts, tmp_path)
    hosts.client.suspend(old)
    hosts.await_state(old, "suspended")
    [(saved,)] = words_after("until", hosts.logs(old))

    new = counter(hosts, tmp_path, {"count.py": COUNTER.replace("with", "using")}, resume_from=old)
    [(count, _, _, *rest)] = words_after("from", hosts.logs(new))
    assert (count, rest) == (saved, ["using", "lowered"])
    hosts.client.suspend(new)
    hosts.await_state(new, "suspended")
    assert (hosts.folder_of(old) / "work/state/count.txt").read_text() == saved


def test_resuming_from_a_job_that_crashed_before_its_first_save_is_refused(hosts, tmp_path):
    script = (
        "from muster_runtime import WorkerPreemptionHandler as Handler\n"
        "open('settings.json', 'w').write('{}')\n"
        "Handler(save=print, restore=print, total_steps=9).run(lambda: 1 / 0)"
    )
    code = upload(hosts, tmp_path, {"train.py": script})
    crashed = hosts.submit([sys.executable, "train.py"], code=code, checkpoints=True, retries=0)
    hosts.await_state(crashed, "failed")
    assert "ZeroDivisionError" in hosts.logs(crashed)

    heir = hosts.submit("echo started", checkpoints=True, resume_from=crashed)
    assert "it saved nothing" in hosts.await_state(heir, "failed")["reason"]
    assert (hosts.logs(heir), hosts.outcomes(heir)) == ("", ["start_failed"])


def test_members_of_an_array_have_their_own_files_and_leave_few_copies(hosts, tmp_path):
    code = upload(hosts, tmp_path, {"notes": "given\n", "data/rows": "x" * 100_000})
    command = "echo $MUSTER_ARRAY_INDEX | tee -a notes >> mine; cat notes mine; wc -c < data/rows"
    array = hosts.submit(command, code=code, checkpoints=True, array=6, gpu=1)
    hosts.await_state(array, "succeeded")

    members = sorted(job["id"] for job in hosts.client.jobs(array=array))
    assert [hosts.logs(job) for job in members] == [f"given\n{n}\n{n}\n100000\n" for n in range(6)]
    assert all(listed(hosts, job).keys() == {"notes", "mine"} for job in members)
    # The array's, and on each host one for the next member.
    wait_until(lambda: len(list(hosts.store.rglob("rows"))) <= 3, "the members' copies to go")


def test_jobs_that_run_or_wait_while_their_agent_is_upgraded_keep_their_files(tmp_path):
    with Hosts(tmp_path) as hosts:
        old = hosts.join(0).agent("old", "--shared", hosts.store, prefix=[sys.executable, "-c", LOCAL_AGENT])
        running, waiting = (counter(hosts, tmp_path / "code") for _ in range(2))
        assert str(hosts.state_of("old")) in hosts.logs(running)
        hosts.client.suspend(waiting)
        hosts.await_state(waiting, "suspended")
        old.kill()
        old.wait()
        hosts.start_agent("old")
        hosts.client.cordon("old")
        hosts.join(1)

        hosts.client.preempt(running)
        wait_until((hosts.folder_of(waiting) / "work/state/count.txt").exists, "the copy")
        hosts.client.resume(waiting)
        for job in (running, waiting):
            logs = hosts.await_log(job, "from ", count=2)
            [(saved,)], (_, (count, *_, rate)) = words_after("until", logs), words_after("from", logs)
            assert (hosts.nodes_of(job), count, rate) == (["host-1"], saved, "lowered")


@pytest.mark.thorough
def test_a_host_that_dies_in_its_setup_does_not_block_the_next_and_its_files_can_be_fetched(tmp_path):
    with Hosts(tmp_path) as hosts:
        setup = "echo setting up | tee -a setups; [ $MUSTER_ATTEMPT = 2 ] || sleep 600"
        job = hosts.join(2).submit("cat setups", checkpoints=True, setup=setup)
        hosts.await_log(job, "setting up")
        hosts.cut_power(hosts.nodes_of(job)[0])
        hosts.await_state(job, "succeeded")
        assert hosts.logs(job, attempt=2) == "setting up\n" * 3

        path = listed(hosts, job)["setups"]
        hosts.join(1).cut_power(hosts.nodes_of(job)[0])
        for each in (path, listed(hosts, job)["setups"]):
            hosts.client.fetch_output(job, each, tmp_path / "fetched")
            assert (tmp_path / "fetched").read_text() == "setting up\n" * 2
