from collections.abc import Iterator

from jobs.gang import Gang, Member
from jobs.spec.schema import JobSpec


class Framework:
    """What Muster must know of a training framework. The defaults suit a job that uses none."""

    def environment(self, gang: Gang, member: Member) -> dict[str, str]:
        """The framework's own variables for one replica."""
        return {}

    def decides(self, spec: JobSpec, role: str, index: int) -> bool:
        """The success rule: an attempt succeeds once every replica that decides has exited 0."""
        return True

    def trainers(self, gang: Gang) -> int:
        """How many replicas, from rank 0 up, step together and so must agree where to stop."""
        return gang.size

    def resizes_in_place(self, spec: JobSpec) -> bool:
        """Whether its elastic role's replicas, but for the first, can come and go while the rest run on."""
        return False

    def default_command(self, spec: JobSpec, role: str) -> list[str] | None:
        return None

    def hides_restart_code(self, log_tail: str, restart_code: int) -> bool:
        """Whether a launcher turned its trainer's restart code into a plain failure."""
        return False

    def problems(self, spec: JobSpec) -> Iterator[tuple[str, str]]:
        """The path and the problem of each field that this framework cannot work with."""
        return iter(())
