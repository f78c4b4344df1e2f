"""Uploading a directory for a job, and saying what the job will not find in it."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from muster.cli.output import note
from muster.client import Client, Overrides
from muster.units import about_memory, counted
from muster.workdir import ENVIRONMENT, Selection

MAX_WARNINGS = 10


def upload(client: Client, selection: Selection) -> Overrides:
    """Returns what a spec records of it."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    for warning in selection.warnings:
        note(f"warning: {warning}")
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Packing", total=selection.size)
        digest = client.upload(
            selection,
            lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total),
        )
    files = sum(not path.is_dir() for path in selection.paths)
    note(f"Uploaded {counted(files, 'file')} ({about_memory(selection.size)}) from {selection.root}.")
    folder = str(selection.root)
    return {
        "code": digest,
        "uploaded_from": folder if folder.isprintable() else None,
        "git": selection.revision,
    }


def warn_of_missing(words: Iterable[str], selection: Selection) -> None:
    """Names each of these paths that exists here and will not exist for the job."""
    warnings = dict.fromkeys(warning for word in words for warning in islice(_missing(word, selection), 1))
    for warning in islice(warnings, MAX_WARNINGS):
        note(f"warning: {warning}")


def _missing(word: str, selection: Selection) -> Iterator[str]:
    root = selection.root
    if word.startswith(("/", "~")) or not word.strip("./") or "\0" in word:
        return
    is_pattern = any(character in word for character in "*?") and not os.path.lexists(root / word)
    # The shell expands a pattern of `*` alone to whatever the job has.
    names = glob.iglob(word, root_dir=root) if is_pattern and word.strip("*") else [word]  # noqa: PTH207
    for name in islice(names, 1000):
        path = Path(os.path.normpath(root / name))
        if not os.path.lexists(path) or any(map(path.is_relative_to, selection.linked)):
            continue
        if not path.is_relative_to(root):
            yield f"{name} is not uploaded: it lies outside {root}. Write {path}, or run from a folder above."
        elif why := selection.why_left_out(path):
            relative = path.relative_to(root)
            subject = f"what {relative} holds" if selection.holds(path) else relative
            pattern = f"!/{relative}/**" if selection.holds(path) else f"!/{relative}"
            remedy = f" Add `{pattern}` to .musterignore, or write {path}." if "matches" in why else ""
            if why != ENVIRONMENT or path not in selection.environments:
                yield f"{subject} is not uploaded: {why.replace(f'({root}/', '(')}.{remedy}"
