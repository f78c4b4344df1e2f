"""Which files of a working directory are uploaded."""

import re
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from muster.archive import MAX_BYTES, MAX_ENTRIES
from muster.errors import RefusedError
from muster.home import home
from muster.units import about_memory, listed

# In rising order of precedence, so `!name` in .musterignore brings back what git ignores.
IGNORE_FILES = (".gitignore", ".musterignore")


@dataclass(frozen=True)
class _Rule:
    """One line of an ignore file."""

    folder: Path
    pattern: re.Pattern[str]
    ignores: bool
    folders_only: bool

    def matches(self, path: Path, is_folder: bool) -> bool:
        # pathspec's expressions also match what lies within a match. Git asks only about the path itself.
        match = self.pattern.fullmatch if self.pattern.groups else self.pattern.search
        return (is_folder or not self.folders_only) and bool(match(path.relative_to(self.folder).as_posix()))


@dataclass(frozen=True)
class Selection:
    root: Path
    paths: list[Path]
    size: int


def select(directory: Path) -> Selection:
    """Everything that is not ignored, committed or not. Stops as soon as it is over the limit."""
    root = directory.resolve()
    if not root.is_dir():
        raise RefusedError(f"{directory} is not a directory.")
    paths: list[Path] = []
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    total = 0
    for path, size in _walk(root, _inherited_rules(root), home().resolve()):
        top = path.relative_to(root).parts[0]
        paths.append(path)
        sizes[top] += size
        counts[top] += 1
        total += size
        if total > MAX_BYTES:
            largest = [f"{name} ({about_memory(size)})" for name, size in sizes.most_common(3)]
            raise _too_much(root, about_memory(MAX_BYTES), largest)
        if len(paths) > MAX_ENTRIES:
            most = [f"{name} ({count:,})" for name, count in counts.most_common(3)]
            raise _too_much(root, f"{MAX_ENTRIES:,} files", most)
    return Selection(root, paths, total)


def _too_much(root: Path, limit: str, culprits: list[str]) -> RefusedError:
    return RefusedError(
        f"{root} holds more than the upload limit of {limit}, most of it in {listed(culprits)}. "
        "List what the job does not need in .musterignore, or run in place with --workdir."
    )


def _walk(folder: Path, inherited: list[_Rule], muster_home: Path) -> Iterator[tuple[Path, int]]:
    rules = inherited + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        status = path.lstat()
        is_folder = stat.S_ISDIR(status.st_mode)
        if path.name == ".git" or _is_ignored(path, is_folder, rules):
            continue
        if is_folder:
            # An environment works only where it was made, and Muster's home holds its secrets.
            if (
                path != muster_home
                and not (path / "pyvenv.cfg").exists()
                and not (path / "conda-meta").exists()
            ):
                yield path, 0
                yield from _walk(path, rules, muster_home)
        elif stat.S_ISREG(status.st_mode):
            yield path, status.st_size
        elif stat.S_ISLNK(status.st_mode):
            yield path, 0


def _is_ignored(path: Path, is_folder: bool, rules: list[_Rule]) -> bool:
    return next((rule.ignores for rule in reversed(rules) if rule.matches(path, is_folder)), False)


def _inherited_rules(root: Path) -> list[_Rule]:
    """Those of the folders between the top of the git checkout and `root`."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return []
    rules = _read_rules(top, top / ".git" / "info" / "exclude")
    for folder in (*reversed(root.parents), root):
        if folder != top and folder.is_relative_to(top) and _is_ignored(folder, True, rules):
            return []  # git would ignore all of it, yet the user chose to run it
        if folder != root and folder.is_relative_to(top):
            rules += _rules_in(folder)
    return rules


def _rules_in(folder: Path) -> list[_Rule]:
    return [rule for name in IGNORE_FILES for rule in _read_rules(folder, folder / name)]


def _read_rules(folder: Path, file: Path) -> list[_Rule]:
    if not file.is_file():
        return []
    text = file.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if "\0" in text:
        raise RefusedError(f"{file} is not UTF-8 text; save it as UTF-8.")
    return [rule for line in text.splitlines() if (rule := _parse_rule(folder, line))]


def _parse_rule(folder: Path, line: str) -> _Rule | None:
    """None for a comment, and for a malformed pattern, which to git matches nothing."""
    folders_only = line.rstrip(" ").endswith("/")
    with suppress(ValueError, re.error):
        for parsed in GitIgnoreSpec.from_lines([line.rstrip(" ")[:-1] if folders_only else line]).patterns:
            if parsed.regex:
                return _Rule(folder, parsed.regex, bool(parsed.include), folders_only)
    return None
