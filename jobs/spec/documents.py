"""Reads YAML or JSON into plain data.

Every scalar stays the text that was typed, so `1.10`, `010` and `no` survive in `env`. The schema
decides which of them are numbers.
"""

import json
from typing import Any

import yaml

from jobs.spec.errors import WHOLE_SPEC, SpecError

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_EXPANDED_TEXT = 4 * MAX_BYTES


def read_documents(source: bytes) -> list[Any]:
    """The documents in `source` that are not empty."""
    if len(source) > MAX_BYTES:
        raise _refusal(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        try:
            return [json.loads(source, parse_int=str, parse_float=str, object_pairs_hook=_json_object)]
        except (json.JSONDecodeError, UnicodeDecodeError):
            builder = _Builder()
            documents = [builder.build(node) for node in yaml.compose_all(source, yaml.SafeLoader)]
            return [document for document in documents if document is not None]
    except RecursionError:
        raise _refusal(f"it is nested deeper than {MAX_DEPTH} levels") from None
    except yaml.MarkedYAMLError as error:
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        context = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise _refusal(f"{problem}{context}", error.problem_mark) from None
    except yaml.YAMLError:
        raise _refusal("it is not text in UTF-8 or UTF-16; save it as UTF-8") from None


def _refusal(problem: str, mark: Any = None) -> SpecError:
    return SpecError({WHOLE_SPEC: f"line {mark.line + 1}: {problem}" if mark else problem})


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise _refusal(f"{key!r} is given twice; keep one")
        result[key] = value
    return result


class _Builder:
    """Expands aliases and merge keys within a budget, since a small file can alias its way to gigabytes."""

    def __init__(self) -> None:
        self.values = 0
        self.text = 0

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        if depth > MAX_DEPTH:
            raise _refusal(f"it is nested deeper than {MAX_DEPTH} levels", node.start_mark)
        if self.values > MAX_VALUES or self.text > MAX_EXPANDED_TEXT:
            limit = f"{MAX_VALUES:,} values or {MAX_EXPANDED_TEXT >> 20} MiB"
            raise _refusal(f"it expands to more than {limit}", node.start_mark)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        self.text += len(node.value)
        return None if node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a template placeholder was left unfilled", key.start_mark)
            self.text += len(key.value)
            value = self.build(child, depth + 1)
            if key.tag.endswith(":merge"):
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise _refusal("<< can only merge mappings", key.start_mark)
                    merged = source | merged
            elif key.value in own:
                raise _refusal(f"{key.value!r} is given twice; keep one", key.start_mark)
            else:
                own[key.value] = value
        return merged | own
