"""A job's environment, its secrets and what it leaves behind, on real nodes."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support.cluster import is_gone
from tests.support.needs import REPOSITORY
from tests.support.waiting import wait_until


def output_of(cluster, command, **fields):
    job = cluster.submit(command, **fields)
    cluster.await_state(job, "succeeded")
    return cluster.logs(job)


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "an env"], check=True)
    return tmp_path / "an env"


def test_a_virtual_environment_gives_its_python(cluster, venv):
    assert (
        output_of(cluster, ["python", "-c", "import sys; print(sys.prefix)"], venv=str(venv)) == f"{venv}\n"
    )


def test_a_conda_environment_is_found_by_name_and_activated(cluster, tmp_path):
    prefix = tmp_path / "miniforge3" / "envs" / "lab"
    files = {
        "bin/tool": '#!/bin/sh\necho "$CONDA_PREFIX $HOOKED $CONFIGURED"\n',
        "conda-meta/state": json.dumps({"env_vars": {"CONFIGURED": "it's $set"}}),
        "etc/conda/activate.d/cuda.sh": "false\nexport HOOKED=$CONDA_DEFAULT_ENV\n",
    }
    for name, text in files.items():
        (prefix / name).parent.mkdir(parents=True)
        (prefix / name).write_text(text)
        (prefix / name).chmod(0o755)
    assert (
        output_of(cluster, ["tool"], conda="lab", env={"HOME": str(tmp_path)}) == f"{prefix} lab it's $set\n"
    )


def test_setup_runs_one_at_a_time_and_its_variables_reach_the_command(cluster, tmp_path):
    setup = [
        f"mkdir {tmp_path}/busy; sleep 0.1; rmdir {tmp_path}/busy",
        'export MADE="for $MUSTER_RANK" GIVEN=$GIVEN+ MUSTER_WORLD_SIZE=9 PYTHONPATH=/lab OMP_NUM_THREADS=5',
        "unset DROPPED; exit",
    ]
    command = 'echo "$MADE $GIVEN $MUSTER_WORLD_SIZE $OMP_NUM_THREADS ${DROPPED-gone}"'
    command += '; python -c "import muster_runtime"'
    logs = output_of(cluster, command, replicas=2, gpu=1, setup=setup, env={"GIVEN": "a", "DROPPED": "b"})
    assert logs.splitlines()[1::2] == ["for 0 a+ 2 5 gone", "for 1 a+ 2 5 gone"]


@pytest.mark.parametrize(
    ("fields", "code", "problem"),
    [
        ({"venv": "/no/env"}, 127, "its virtual environment /no/env does not exist there"),
        ({"conda": "nope"}, 127, "its conda environment nope does not exist there"),
        ({"required_paths": ["/", "/no/data"]}, 1, "/no/data does not exist there"),
        ({"setup": "echo no such wheel; exit 3"}, 3, "its setup exited with code 3: no such wheel"),
        ({"setup": "false | cat\necho unreached"}, 1, "its setup exited with code 1."),
        ({"setup": "export PATH=/nowhere"}, 127, "command not found: 'true'"),
    ],
    ids=range(6),
)
def test_what_is_missing_fails_before_the_barrier_and_names_the_node(cluster, fields, code, problem):
    job = cluster.await_state(cluster.submit(["true"], **fields), "failed")
    (attempt,) = cluster.client.attempts(job["id"])
    assert f"on {attempt['replicas'][0]['node']} could not start: {problem}" in job["reason"]
    assert (job["exit_code"], attempt["released_at"]) == (code, None)


def test_run_does_not_fall_back_on_another_python_where_the_callers_is_broken(cluster, venv):
    (venv / "bin" / "python").unlink()
    (venv / "bin" / "python").symlink_to("/usr/bin/python2.2")
    activated = cluster.env | {"PATH": f"{venv}/bin:{cluster.env['PATH']}", "VIRTUAL_ENV": str(venv)}
    flags = ["--workdir", "/", "--", "python", "-V"]
    result = cluster.cli("run", *flags, env=activated)
    assert (result.returncode, "links to /usr/bin/python2.2" in result.stderr) == (127, True)
    assert cluster.cli("run", "--no-environment", *flags, env=activated).returncode == 0


def test_a_setup_with_a_trap_of_its_own_still_passes_on_its_variables(cluster):
    assert (
        output_of(cluster, "echo $MADE", setup="trap 'echo tidied' EXIT; export MADE=yes") == "tidied\nyes\n"
    )


def test_a_cancel_ends_a_setup(cluster):
    job = cluster.submit(["true"], setup="sleep 600 & echo $!; wait")
    pid = int(cluster.await_log(job, "\n"))
    cluster.client.cancel(job)
    wait_until(lambda: is_gone(pid), "the setup to be killed")


def test_a_secret_is_in_no_log_and_no_process_listing(cluster):
    value = "sk-" + os.urandom(12).hex()
    assert cluster.cli("secret", "set", "API_KEY", input=f"{value}\r\n").returncode == 0
    job = cluster.submit(
        'echo "$API_KEY has ${#API_KEY}"; sleep 600', secrets=["API_KEY"], setup="echo $API_KEY"
    )
    assert cluster.await_log(job, "has") == f"{'*' * 27}\n{'*' * 27} has 27\n"
    assert not [p for p in psutil.process_iter(["cmdline"]) if value in " ".join(p.info["cmdline"] or ())]
    assert cluster.cli("secret", "list").stdout.split()[2] == "API_KEY"


def test_outputs_and_what_was_written_beside_the_code_can_be_fetched(cluster, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "unchanged.py").touch()
    script = f"""
        echo beside > notes.txt; cd $MUSTER_OUTPUT_DIR; mkdir "a b"; : > empty; echo at > @odd; mkfifo pipe
        head -c 9000000 /dev/urandom | tee {tmp_path}/model > "a b/é.pt"
        ln -s {cluster.home}/secret-key stolen; ln -s {cluster.home} folder; ln -s empty latest
    """
    assert cluster.cli("run", "--name", "writer", script, cwd=code).returncode == 0
    node = cluster.client.attempts("writer")[0]["replicas"][0]["node"]
    expected = [f"@{node}/output/@odd", "empty", "latest", "a b/é.pt", f"@{node}/workdir/notes.txt"]
    assert [
        file["path"] for file in json.loads(cluster.cli("outputs", "writer", "--json").stdout)
    ] == expected

    assert cluster.cli("outputs", "writer", "--to", tmp_path / "got").returncode == 0
    assert (tmp_path / "got" / "a b" / "é.pt").read_bytes() == (tmp_path / "model").read_bytes()
    assert (tmp_path / "got" / expected[-1]).read_text() == "beside\n"
    assert "--force" in cluster.cli("outputs", "writer", "a b", "--to", tmp_path / "got").stderr
    for path in (
        "stolen",
        "folder/secret-key",
        "../../../../secret-key",
        "/etc/hosts",
        "pipe",
        "a b",
        "@x/y",
    ):
        with pytest.raises(Exception, match="has no output"):
            cluster.client.fetch_output("writer", path, tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_a_job_starts_from_anothers_checkpoint_and_leaves_it_as_it_was(cluster):
    code = cluster.client.upload(REPOSITORY / "examples" / "numpy")

    def train(steps, **fields):
        env = {"STEPS": steps, "STEP_SECONDS": 0.002}
        return cluster.submit(
            [sys.executable, "train.py"], replicas=2, env=env, code=code, checkpoints=True, **fields
        )

    first = train(10**6)
    cluster.await_log(first, "step 50 ")
    cluster.client.suspend(first)
    saved = cluster.await_state(first, "suspended")["checkpoint_step"]
    for _ in range(2):
        cluster.await_state(fork := train(saved + 20, resume_from=first), "succeeded")
        assert cluster.client.attempts(fork)[0]["resumed_step"] == saved

    cluster.await_state(bare := cluster.submit(["true"]), "succeeded")
    assert "has no checkpoint" in cluster.await_state(train(1, resume_from=bare), "failed")["reason"]
