"""`muster run` in projects as people keep them: under git, installed in place, with a .venv of their own."""

import os
import subprocess

import pytest

from tests.support.needs import program
from tests.support.projects import git, make, make_venv, repository

SHOW = "import sys, lab, lab._version as v; print(lab.RATE, v.NUMBER, open(sys.prefix + '/mark').read())"
# What setuptools installs for a project that has no src folder.
FINDER = """
import importlib.util, sys
MAPPING = {'lab': %r}
class _EditableFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + '/__init__.py')
sys.meta_path.append(_EditableFinder)
"""


@pytest.fixture
def project(tmp_path):
    files = {
        ".gitignore": "_version.py\n.venv\n",
        "pyproject.toml": '[project]\nname = "lab"\nversion = "1"\n',
        "src/lab/__init__.py": "RATE = 'submitted'",
        "show.py": SHOW,
        "train.sh": "source .venv/bin/activate\ncd src/lab\npython ../../show.py",
    }
    root = repository(tmp_path / "my lab", files)
    make_venv(root / ".venv")
    return make(root, {"src/lab/_version.py": "NUMBER = 7", ".venv/mark": "own"})


def install(project, files):
    make(next(project.glob(".venv/lib/python*/site-packages")), files)


def output_after_an_edit(cluster, project, *command, **variables):
    """The job waits while its owner moves on to other work."""
    sent = cluster.cli("run", "-d", "--suspend", *command, cwd=project, env=cluster.env | variables)
    assert sent.returncode == 0, sent.stderr
    make(project, {"src/lab/__init__.py": "RATE = 'edited'"})
    cluster.client.resume(job := int(sent.stdout))
    cluster.await_state(job, "succeeded")
    return cluster.logs(job)


@pytest.mark.parametrize(
    "command",
    [
        ["--", ".venv/bin/python", "show.py"],
        ["--checkpoints", "--", "bash", "train.sh"],
        ["source .venv/bin/activate && python show.py"],
        ["--venv", ".venv", "--", "python", "show.py"],
        ["cd . && A=1 PYTHONPATH=. .venv/bin/python show.py"],
        ["--", "env", "PYTHONPATH=my lib", ".venv/bin/python", "show.py"],
    ],
    ids=range(6),
)
def test_the_projects_venv_works_and_imports_the_uploaded_copy(cluster, project, command):
    install(project, {"__editable__.lab-1.pth": f"{project}/src\n"})
    assert output_after_an_edit(cluster, project, *command) == "submitted 7 own\n"


def test_an_install_by_finder_imports_the_uploaded_copy(cluster, project, tmp_path):
    (tmp_path / "alias").symlink_to(project)
    finder = FINDER % f"{tmp_path}/alias/src/lab"
    install(project, {"lab.pth": "import __editable___lab_finder", "__editable___lab_finder.py": finder})
    active = {"VIRTUAL_ENV": f"{project}/.venv", "PATH": f"{project}/.venv/bin:{os.environ['PATH']}"}
    assert output_after_an_edit(cluster, project, "--", "python", "show.py", **active) == "submitted 7 own\n"


def test_pythonpath_leads_into_the_upload_and_its_sitecustomize_still_runs(cluster, project):
    make(project, {"src/sitecustomize.py": "import os\nif 'MUSTER_JOB' in os.environ: print('customized')"})
    command = ["--", ".venv/bin/python", "show.py"]
    output = output_after_an_edit(cluster, project, *command, PYTHONPATH=f"{project}/src")
    assert output == "customized\nsubmitted 7 own\n"


def test_an_editable_install_is_found_after_its_folder_has_gone(cluster, project):
    install(project, {"lab.pth": f"{project}/src\n"})
    sent = cluster.cli(
        "run", "-d", "--suspend", ".venv/bin/python -c 'import lab; print(lab.RATE)'", cwd=project
    )
    (project / "src").rename(project / "on another branch")
    cluster.client.resume(job := int(sent.stdout))
    cluster.await_state(job, "succeeded")
    assert cluster.logs(job) == "submitted\n"


def test_submit_records_the_commit_and_imports_the_uploaded_copy_too(cluster, project):
    install(project, {"lab.pth": f"{project}/src\n"})
    git(project, "remote", "add", "origin", "https://ada:hunter2@example.org/lab.git")
    command = "echo $MUSTER_GIT_COMMIT; python show.py"
    make(project, {"job.yaml": f"suspend: true\nvenv: {project}/.venv\nroles:\n w:\n  command: {command}"})
    job = int(cluster.cli("submit", "job.yaml", "--upload", ".", cwd=project).stdout)
    make(project, {"src/lab/__init__.py": "RATE = 'edited'"})
    cluster.client.resume(job)
    record, commit = cluster.await_state(job, "succeeded"), git(project, "rev-parse", "HEAD")
    assert record["spec"]["git"] == {"commit": commit, "branch": "main", "dirty": True}
    assert f"Commit: {commit[:10]} on main, with uncommitted changes" in cluster.cli("status", job).stdout
    assert (cluster.logs(job), "hunter2" in str(record)) == (f"{commit}\nsubmitted 7 own\n", False)


def test_a_job_that_makes_its_own_venv_leaves_the_projects_alone(cluster, project):
    setup = "python -m venv --without-pip --clear .venv"
    result = cluster.cli("run", "--setup", setup, ".venv/bin/python -c 'print(1)'", cwd=project)
    assert (result.stdout, (project / ".venv/mark").exists()) == ("1\n", True)


def test_a_venv_that_the_job_makes_does_not_shadow_the_one_that_it_names(cluster, project):
    command = "python -m venv --without-pip .venv; python -c 'import sys; print(*sys.path)'"
    result = cluster.cli("run", "--venv", ".venv", command, cwd=project)
    assert (result.stdout.count("/.venv/"), f"{project}/.venv/" in result.stdout) == (1, True)


def test_a_node_that_lacks_the_projects_venv_says_where_it_should_be(cluster, project):
    sent = cluster.cli("run", "-d", "--suspend", "--", ".venv/bin/python", cwd=project)
    (project / ".venv").rename(project / "elsewhere")
    cluster.client.resume(job := int(sent.stdout))
    assert f"leads to {project}/.venv/bin/python" in cluster.await_state(job, "failed")["reason"]


def test_uv_is_told_to_use_the_projects_venv_as_it_is_or_else_its_own(cluster, project):
    show = "echo ${UV_NO_SYNC:-syncs} ${UV_PROJECT_ENVIRONMENT##*/}"
    assert cluster.cli("run", show, cwd=project).stdout == "1\n"
    (project / ".venv/bin/python").unlink()
    assert cluster.cli("run", show, cwd=project).stdout == "syncs .venv-of-job\n"


@pytest.mark.thorough
@pytest.mark.parametrize("works_on_the_node", [True, False])
def test_uv_run_never_changes_the_projects_venv(cluster, project, works_on_the_node):
    uv = [program("uv"), "--offline", "--no-python-downloads", "--quiet", "run"]
    install(project, {"lab.pth": f"{project}/src\n"})
    if not works_on_the_node:
        (project / ".venv/bin/python").unlink()
        (project / ".venv/bin/python").symlink_to("/no/python")

    def listing():
        return subprocess.check_output(["find", project / ".venv", "-not", "-name", ".lock"], text=True)

    before = listing()
    script = ["show.py"] if works_on_the_node else ["python", "-c", "import sys; print(sys.prefix[-6:])"]
    output = output_after_an_edit(cluster, project, "--", *uv, *script)
    assert (output, listing()) == ("submitted 7 own\n" if works_on_the_node else "of-job\n", before)
