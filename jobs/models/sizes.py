from typing import NamedTuple

from muster.units import counted

MOST_LISTED = 12


class SizeLimit(NamedTuple):
    """The sizes of a role, among those that the spec allows, at which the job's result stays the same."""

    role: str
    sizes: list[int]
    reason: str
    # The training run that said so. A later one may have other sizes.
    run: int
    # The size at which it would not go on, if that is how this came to be known.
    refused: int | None = None
    # The last run in which reports cannot widen it: back at its old size, a job sees nothing wrong.
    binds_through: int = 0
    # From a run that has yet to take a step. The scheduler keeps to it, but its owner need not.
    provisional: bool = False

    @property
    def explanation(self) -> str:
        why = f": {self.reason}." if self.reason else "."
        if not self.sizes:
            return f"No size that its spec allows would keep its result the same{why}"
        if self.refused is None:
            return f"Its result stays the same only with {self._choices}{why}"
        refused = counted(self.refused, self.role)
        return f"With {refused} its result would change, so it goes on only with {self._choices}{why}"

    @property
    def _choices(self) -> str:
        *first, last = self.sizes
        if len(first) > MOST_LISTED:
            return f"{', '.join(map(str, first[:MOST_LISTED]))} … {counted(last, self.role)}"
        return " or ".join(filter(None, [", ".join(map(str, first)), counted(last, self.role)]))
