"""Points imports that lead into the user's project, as an editable install's do, at its uploaded copy.

What the upload lacks is still found in the original: a compiled extension, or a generated `_version.py`.
"""

# pathlib is slow to import, and every Python process of a job runs this.
# ruff: noqa: PTH110, PTH117, PTH118, PTH120, PTH123, PTH208

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Iterator, Sequence


def redirect(original: str, copy: str) -> None:
    redirection = _Redirection(original, copy)
    # Python drops a .pth file's folder if it is absent here, though the upload may have it.
    absent = [entry for entry in _listed_in_pth_files() if not os.path.exists(entry)]
    entries = []
    for entry in (*sys.path, *absent):
        moved = redirection.move(entry)
        if moved != entry:
            entries.append(moved)
        if entry not in absent:
            entries.append(entry)
    sys.path[:] = entries
    for table in _tables_of_editable_finders():
        for module, place in list(table.items()):
            if isinstance(place, str):
                table[module] = redirection.move(place)
            elif isinstance(place, list):
                table[module] = [redirection.move(each) if isinstance(each, str) else each for each in place]
    if redirection.moved:
        sys.meta_path.append(redirection)


class _Redirection:
    """As the last finder, it looks in the original for the submodules that a moved package lacks."""

    def __init__(self, original: str, copy: str) -> None:
        self._original, self._copy = os.path.realpath(original), copy
        # The job may have made another environment under the same name.
        prefixes = (sys.prefix, sys.base_prefix)
        self._environments = [each for each in prefixes if _within(os.path.realpath(each), self._original)]
        self.moved: dict[str, str] = {}

    def move(self, path: str) -> str:
        """The same place in the copy, if it has one."""
        within = _within(os.path.realpath(path), self._original) if os.path.isabs(path) else None
        if within is None or _within(path, self._copy) is not None:
            return path
        if any(_within(path, prefix) is not None for prefix in self._environments):
            return path
        moved = os.path.normpath(self._copy + within)
        # setuptools names a module without its suffix. The upload's links lead back to environments.
        if not any(map(os.path.exists, (moved, f"{moved}.py"))) or os.path.realpath(
            moved
        ) == os.path.realpath(path):
            return path
        if path.endswith(f"{os.sep}__init__.py"):
            self.moved[os.path.dirname(moved)] = os.path.dirname(path)
        else:
            self.moved[moved] = path
        return moved

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        originals = [
            original + within
            for folder in path or ()
            for moved, original in self.moved.items()
            if (within := _within(folder, moved)) is not None
        ]
        return PathFinder.find_spec(name, originals)


def _within(path: str, folder: str) -> str | None:
    """The rest of the path, from its separator."""
    return path[len(folder) :] if (path + os.sep).startswith(folder + os.sep) else None


def _listed_in_pth_files() -> Iterator[str]:
    for folder in sys.path:
        if folder.endswith(("site-packages", "dist-packages")):
            try:
                for name in sorted(os.listdir(folder)):
                    if name.endswith(".pth"):
                        with open(os.path.join(folder, name), errors="replace") as file:
                            yield from (line.rstrip() for line in file if line.startswith(os.sep))
            except OSError:
                continue


def _tables_of_editable_finders() -> Iterator[dict[str, Any]]:
    """Some installs add a finder with a table of modules' paths: those of setuptools, `editables` and kin."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            yield from (getattr(module, table, {}) for table in ("MAPPING", "NAMESPACES"))
    for finder in sys.meta_path:
        for attribute in ("_redirections", "known_source_files"):
            if "editable" in getattr(finder, "__module__", ""):
                yield getattr(finder, attribute, {})
