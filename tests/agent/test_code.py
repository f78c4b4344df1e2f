"""Choosing, packing and unpacking a user's code."""

import io
import os
import subprocess
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster import archive
from muster.errors import RefusedError
from muster.workdir import select
from tests.support.needs import program


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def chosen(root):
    return {str(path.relative_to(root)) for path in select(root).paths if not path.is_dir()}


def tar_of(path, *members):
    with tarfile.open(path, "w:gz") as tar:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, link
            tar.addfile(member, io.BytesIO())
    return path


PATTERNS = [
    "*.log",
    "!keep.log",
    "/a",
    "a/",
    "b/*",
    "!b/a",
    "**/b/x",
    "a/**",
    "x",
    "!x",
    "*",
    "!*/",
    "# x",
    "[",
    "x ",
]
NAMES = ["x", "keep.log", "a/x", "a/n.log", "a/b/x", "b/x", "b/a/x", "b/keep.log"]


@settings(max_examples=60)
@given(
    top=st.lists(st.sampled_from(PATTERNS), max_size=4),
    nested=st.lists(st.sampled_from(PATTERNS), max_size=2),
)
def test_what_is_ignored_is_what_git_ignores(top, nested):
    with tempfile.TemporaryDirectory() as folder:
        root, git = Path(folder), [program("git"), "-C", folder, "-c", "core.excludesFile="]
        make(
            root, dict.fromkeys(NAMES, "") | {".gitignore": "\n".join(top), "a/.gitignore": "\n".join(nested)}
        )
        subprocess.check_call([*git, "init", "-q"])
        listed = subprocess.check_output([*git, "ls-files", "--others", "--exclude-standard"], text=True)
        assert chosen(root) == set(listed.split())


def test_musterignore_has_the_last_word_however_it_was_saved(tmp_path):
    ignores = {".gitignore": "*.local\n", ".musterignore": b"\xef\xbb\xbfdata/\r\n!config.local\r\n"}
    make(tmp_path, ignores | dict.fromkeys(["config.local", "other.local", "data/big", "env/pyvenv.cfg"], ""))
    assert chosen(tmp_path) == {*ignores, "config.local"}


def test_the_checkouts_rules_apply_in_a_subfolder_unless_they_ignore_all_of_it(tmp_path):
    make(tmp_path, {".git/info/exclude": "*.tmp", ".gitignore": "*.pt\nscratch/"})
    make(tmp_path, dict.fromkeys(["src/a.py", "src/a.pt", "src/a.tmp", "scratch/try.py"], ""))
    assert (chosen(tmp_path / "src"), chosen(tmp_path / "scratch")) == ({"a.py"}, {"try.py"})


def test_too_much_is_refused_naming_the_culprit(tmp_path):
    make(tmp_path, {"data/huge": "", "train.py": ""})
    os.truncate(tmp_path / "data/huge", 10 << 30)
    with pytest.raises(RefusedError, match=r"512 MiB, most of it in data \(10 GiB\).*\.musterignore"):
        select(tmp_path)


def test_a_tree_arrives_as_it_was(tmp_path):
    root, packed, target = tmp_path / "project", tmp_path / "code.tar.gz", tmp_path / "elsewhere" / "code"
    make(tmp_path, {"project/run.sh": "true", f"project/deep/{'é' * 120}.py": "x", "datasets/rows": "1"})
    (root / "run.sh").chmod(0o4755)
    (root / "empty").mkdir()
    (root / "data").symlink_to("../datasets")
    (root / "start").symlink_to("run.sh")
    os.mkfifo(root / "pipe")
    with packed.open("wb") as file:
        archive.pack(root, select(root).paths, file, lambda done: None)
    target.parent.mkdir()
    archive.unpack(packed, target)

    assert chosen(target) == chosen(root)
    assert (target / "run.sh").stat().st_mode & 0o7777 == 0o755
    assert ((target / "data/rows").read_text(), (target / "start").readlink()) == ("1", Path("run.sh"))
    assert (target / "empty").is_dir()


FILE, LINK = tarfile.REGTYPE, tarfile.SYMTYPE


@pytest.mark.parametrize(
    ("members", "problem"),
    [
        ([("../up", FILE, "")], "outside"),
        ([("/absolute", FILE, "")], "outside"),
        ([("link", LINK, ".."), ("link/through", FILE, "")], "behind a link"),
        ([("link/first", FILE, ""), ("link", LINK, "..")], "twice"),
        ([("hard", tarfile.LNKTYPE, "../secret")], "not a plain file"),
        ([("device", tarfile.CHRTYPE, "")], "not a plain file"),
        ([("x" * (2 << 20), FILE, "")], "oversized"),
    ],
    ids=range(7),
)
def test_an_unsafe_archive_is_refused(tmp_path, members, problem):
    with pytest.raises(archive.BadArchiveError, match=problem):
        archive.check(tar_of(tmp_path / "code.tar.gz", *members))


def test_an_archive_that_is_cut_short_or_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    packed = tar_of(tmp_path / "code.tar.gz", *[(str(n), FILE, "") for n in range(50)])
    (tmp_path / "cut").write_bytes(packed.read_bytes()[:200])
    with pytest.raises(archive.BadArchiveError, match="not a whole"):
        archive.check(tmp_path / "cut")
    monkeypatch.setattr(archive, "MAX_ENTRIES", 49)
    with pytest.raises(archive.BadArchiveError, match="limit"):
        archive.check(packed)


PATHS = st.lists(st.sampled_from(["a", "b", ".", ".."]), min_size=1, max_size=3).map("/".join)


@given(st.lists(st.tuples(PATHS, st.sampled_from([FILE, LINK, tarfile.DIRTYPE]), PATHS), max_size=4))
def test_unpacking_never_writes_outside_its_target(members):
    with tempfile.TemporaryDirectory() as folder:
        nest = Path(folder, "1", "2", "3")
        nest.mkdir(parents=True)
        with suppress(archive.BadArchiveError):
            archive.unpack(tar_of(nest / "code.tar.gz", *members), nest / "code")
        outside = {path.name for parent in (nest, *nest.parents[:3]) for path in parent.iterdir()}
        assert outside == {"1", "2", "3", "code", "code.tar.gz"}
