from collections.abc import Mapping

WHOLE_SPEC = "spec"


class SpecError(ValueError):
    """What is wrong with a job spec, by the dotted path of each field."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        self.problems = dict(problems)
        super().__init__("; ".join(f"{path}: {problem}" for path, problem in self.problems.items()))
