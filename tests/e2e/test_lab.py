"""Sweeps, and the commands with which a lab is run."""

import json
import stat

from tests.support.receiver import receiver
from tests.support.waiting import wait_until


def test_a_sweep_keeps_to_its_cap_and_its_end_is_told_and_awaited(own_cluster, tmp_path):
    with receiver(503) as hook:
        own_cluster.env["MUSTER_WEBHOOK_HOSTS"] = hook.host
        cluster = own_cluster.up()
        cluster.client.set_secret("WEBHOOK_KEY", "a shared key")
        script = "i=$MUSTER_ARRAY_INDEX; mkdir $i; echo member $i of $(ls | wc -l); sleep 0.2; rmdir $i"
        (slots := tmp_path / "slots").mkdir()
        flags = ["--name", "sweep", "--array", "6%2", "--webhook", f"http://{hook.host}/", "--workdir", slots]
        assert cluster.cli("run", "-d", *flags, script).returncode == 0
        assert cluster.cli("run", "--after", "sweep", "--workdir", slots, "ls | wc -l").stdout == "0\n"
        wait_until(lambda: len(hook.calls) == 2, "the second call")
    assert json.loads(hook.calls[1][1])["job"]["reason"] == "6 members: 6 succeeded."
    seen = [
        line.split() for line in cluster.cli("logs", "sweep").stdout.splitlines() if line.startswith("member")
    ]
    assert sorted(words[1] for words in seen) == list("012345")
    assert {words[3] for words in seen} <= {"1", "2"}
    assert [len(cluster.cli("ps", *flags).stdout.splitlines()) for flags in ([], ["--array", "sweep"])] == [
        3,
        7,
    ]
    assert cluster.cli("logs", "sweep[4]").stdout.startswith("member 4")


def test_login_keeps_only_a_token_that_works(cluster, tmp_path):
    env = cluster.env | {"MUSTER_HOME": str(tmp_path / "laptop")}
    address = cluster.client.url.removeprefix("http://")
    assert cluster.cli("login", address, input="wrong", env=env).returncode == 1
    assert "muster login" in cluster.cli("nodes", env=env).stderr
    assert "as admin" in cluster.cli("login", address, input=f"{cluster.token}\n", env=env).stderr
    assert stat.S_IMODE((tmp_path / "laptop" / "client.json").stat().st_mode) == 0o600
    assert cluster.cli("nodes", env=env).returncode == 0


def test_the_shell_completes_commands_jobs_and_nodes(cluster):
    def completions(line):
        variables = {
            "_MUSTER_COMPLETE": "complete_bash",
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
        }
        return cluster.cli(env=cluster.env | variables).stdout.split()

    for name in ("completable", "comp$(date)"):
        cluster.submit(["true"], name=name)
    assert completions("muster doc") == ["doctor"]
    assert completions("muster logs comp") == ["completable"]
    assert completions("muster cordon local-3") == ["local-3"]


def test_doctor_passes_a_sound_cluster_and_names_each_fault(own_cluster, tmp_path):
    def problems():
        result = cluster.cli("doctor", "--json")
        found = {each["check"]: each["message"] for each in json.loads(result.stdout) if not each["ok"]}
        assert result.returncode == bool(found)
        return found

    cluster = own_cluster.up()
    cluster.agent("sound")
    wait_until(lambda: not problems(), "the first tick")

    # A host whose clock is an hour fast, and which listens on an address other than the one it gave.
    (tmp_path / "sitecustomize.py").write_text(
        "import socket, time\n"
        "real, serve = time.time, socket.create_server\n"
        "time.time = lambda: real() + 3630\n"
        "socket.create_server = lambda address, **_: serve(('127.0.0.2', 0))\n"
    )
    path = f"PYTHONPATH={tmp_path}:{cluster.env['PYTHONPATH']}"
    cluster.agent("odd", "--shared", tmp_path / "own", prefix=["env", path])
    found = problems()
    assert found.keys() == {"clocks", "storage", "network"}
    assert "of odd is 1h" in found["clocks"]
    assert f"{tmp_path}/own on odd" in found["storage"]
    assert "cannot reach odd at 127.0.0.1 (Connection refused)" in found["network"]


def test_an_admin_plans_maintenance_and_calls_it_off(own_cluster):
    cluster = own_cluster.up()
    planned = cluster.cli("maintenance", "schedule", "local", "--start", "+2h", "--duration", "1h", "--json")
    job = cluster.submit(["true"])
    wait_until(lambda: "closing for maintenance" in cluster.client.job(job)["reason"], "its reason")
    assert cluster.cli("maintenance", "schedule", "--start", "noonish", "--duration", "1h").returncode == 2
    cluster.cli("maintenance", "end", json.loads(planned.stdout)["id"])
    cluster.await_state(job, "succeeded")
