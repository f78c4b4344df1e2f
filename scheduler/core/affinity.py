"""Kubernetes' required node affinity."""

import re
from collections.abc import Mapping
from typing import NamedTuple

NODE_NAME = "metadata.name"


class Requirement(NamedTuple):
    key: str
    operator: str
    values: frozenset[str]

    def is_met_by(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        if value is None or not re.fullmatch(r"[+-]?[0-9]{1,18}", value):
            return False
        (bound,) = map(int, self.values)
        return int(value) > bound if self.operator == "Gt" else int(value) < bound


# A node must meet every requirement of one term.
Affinity = frozenset[frozenset[Requirement]]


def matches(affinity: Affinity, name: str, labels: frozenset[tuple[str, str]]) -> bool:
    facts = dict(labels) | {NODE_NAME: name}
    return any(all(requirement.is_met_by(facts) for requirement in term) for term in affinity)
