"""What a Python program plainly uses, from its source and that of the project's modules that it imports."""

import ast
import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

MAX_FILES = 200
MAX_BYTES = 1 << 20


@dataclass
class Uses:
    # What it imports, and the attributes that it takes from those, in full: `torch.distributed.barrier`.
    names: set[str] = field(default_factory=set)
    # The variables that it reads as `os.environ[NAME]`, and the names that it mentions in any other way.
    required_variables: set[str] = field(default_factory=set)
    optional_variables: set[str] = field(default_factory=set)
    # The first part of each string, in case it is a relative path.
    path_starts: set[str] = field(default_factory=set)

    @property
    def variables(self) -> set[str]:
        return self.required_variables | self.optional_variables

    def first(self, *patterns: str) -> str | None:
        """The shortest name that one of these expressions matches, or that lies within such a name."""
        pattern = re.compile(rf"({'|'.join(patterns)})(?=\.|$)")
        return min(
            (match[0] for name in self.names if (match := pattern.match(name))), key=_by_length, default=None
        )


def _by_length(name: str) -> tuple[int, str]:
    return len(name), name


def read_uses(scripts: Sequence[Path | str], search_path: Sequence[Path]) -> Uses:
    """A string is source code, as after `python -c`."""
    uses, waiting, seen = Uses(), deque(scripts), set(scripts)
    folders = [*(script.parent for script in scripts if isinstance(script, Path)), *search_path]
    for _ in range(MAX_FILES):
        if not waiting:
            break
        script = waiting.popleft()
        nodes = list(ast.walk(_parse(script)))
        _note(nodes, uses)
        for file in _imported_files(nodes, script, folders):
            if file not in seen:
                seen.add(file)
                waiting.append(file)
    return uses


def module_files(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    """The files that importing this module runs, outermost first."""
    for folder in folders:
        parts = name.split(".")
        stems = [folder.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
        files = [
            file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if is_file(file)
        ]
        if files:
            yield from files
            return


def is_file(path: Path) -> bool:
    """Any word of a command may be tried, however long."""
    try:
        return path.is_file()
    except (OSError, ValueError):
        return False


def _parse(script: Path | str) -> ast.Module:
    try:
        if isinstance(script, Path) and script.stat().st_size > MAX_BYTES:
            return ast.Module([], [])
        source = script.read_bytes().decode("utf-8-sig", "replace") if isinstance(script, Path) else script
    except OSError:
        return ast.Module([], [])
    # The job's Python may have newer syntax than ours. Its imports can still be read.
    imports = re.findall(r"(?m)^[ \t]*(import [\w., ]+|from [\w.]+ import (?:\([^)]*\)|[\w, *]+))", source)
    for text in (source, "\n".join(imports)):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return ast.Module([], [])


def _note(nodes: Sequence[ast.AST], uses: Uses) -> None:
    aliases = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                uses.names.add(each.name)
                top = each.name.partition(".")[0]
                aliases[each.asname or top] = each.name if each.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for each in node.names:
                uses.names.add(f"{node.module}.{each.name}")
                aliases[each.asname or each.name] = f"{node.module}.{each.name}"
    required = {
        node.slice
        for node in nodes
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Load)
        and _full_name(node.value, aliases) == "os.environ"
    }
    for node in nodes:
        if isinstance(node, ast.Attribute) and (name := _full_name(node, aliases)):
            uses.names.add(name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            uses.path_starts.add(node.value.removeprefix("./").partition("/")[0])
            if node.value.isupper():
                (uses.required_variables if node in required else uses.optional_variables).add(node.value)


def _full_name(node: ast.expr, aliases: dict[str, str]) -> str | None:
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    return ".".join([aliases[node.id], *parts]) if isinstance(node, ast.Name) and node.id in aliases else None


def _imported_files(nodes: Sequence[ast.AST], script: Path | str, folders: Sequence[Path]) -> Iterator[Path]:
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                yield from module_files(each.name, folders)
        elif isinstance(node, ast.ImportFrom):
            packages = list(script.parents) if isinstance(script, Path) else []
            start = packages[node.level - 1 : node.level] if node.level else folders
            for each in node.names:
                yield from module_files(".".join(filter(None, [node.module, each.name])), start)
