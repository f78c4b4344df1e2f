from collections.abc import Mapping

from muster.terminal import one_line

WHOLE_SPEC = "spec"


def printable(message: str) -> str:
    """A message may quote a file, whose escapes can spell what no terminal or database should be given."""
    return one_line(message).encode(errors="replace").decode()


class SpecError(ValueError):
    """What is wrong with a job spec, by the dotted path of each field."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        self.problems = {printable(path): printable(problem) for path, problem in problems.items()}
        super().__init__("; ".join(f"{path}: {problem}" for path, problem in self.problems.items()))
