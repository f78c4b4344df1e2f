"""Users' projects: folders, repositories and virtual environments."""

import subprocess
import sys

from tests.support.needs import program


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def git(folder, *arguments):
    settings = ("user.name=Ada", "user.email=ada@example.org", "protocol.file.allow=always")
    command = [program("git"), *(word for each in settings for word in ("-c", each)), *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def repository(root, files):
    """With all these files committed on `main`, even those that they ignore."""
    make(root, files)
    git(root, "init", "--initial-branch", "main")
    git(root, "add", "--force", ".")
    git(root, "commit", "--message", "Start")
    return root


def make_venv(prefix):
    """Returns its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    return next(prefix.glob("lib/python*/site-packages"))
