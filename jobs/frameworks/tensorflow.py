import json
from collections.abc import Iterator

from jobs.frameworks.base import Framework
from jobs.gang import Gang, Member
from jobs.spec.schema import JobSpec

LEADERS = ("chief", "master")
TRAINERS = (*LEADERS, "worker")
ROLES = (*TRAINERS, "ps", "evaluator")


class TensorFlow(Framework):
    def environment(self, gang: Gang, member: Member) -> dict[str, str]:
        cluster: dict[str, object] = dict(sorted(gang.cluster.items()))
        if self.resizes_in_place(gang.spec) and member.role != "ps":
            # Sparse, so that it never waits for a worker that has left.
            own = {member.index: gang.cluster["worker"][member.index]} if member.role == "worker" else {}
            cluster["worker"] = own
        config = {
            "cluster": cluster,
            "task": {"type": member.role, "index": member.index},
            "environment": "cloud",
        }
        return {"TF_CONFIG": json.dumps(config, separators=(",", ":"))}

    def decides(self, spec: JobSpec, role: str, index: int) -> bool:
        # Parameter servers never exit, nor do workers that a coordinator drives.
        return role in (LEADERS if _has_coordinator(spec) else TRAINERS)

    def trainers(self, gang: Gang) -> int:
        if "ps" in gang.cluster or _has_coordinator(gang.spec):
            return 1
        return sum(len(gang.cluster.get(role, ())) for role in TRAINERS)

    def resizes_in_place(self, spec: JobSpec) -> bool:
        if spec.elastic_role != "worker" or "ps" not in spec.active_roles:
            return False
        # A coordinator learns of its workers only as it starts, and so must save and start again.
        return spec.roles["worker"].command is not None and not (spec.checkpoints and _has_coordinator(spec))

    def default_command(self, spec: JobSpec, role: str) -> list[str] | None:
        if role == "ps" or (role == "worker" and _has_coordinator(spec)):
            return ["python3", "-m", "muster_runtime.tensorflow"]
        return None

    def problems(self, spec: JobSpec) -> Iterator[tuple[str, str]]:
        roles = spec.active_roles
        for name, role in roles.items():
            if name not in ROLES:
                yield f"roles.{name}", f"TensorFlow has no such role; use one of {', '.join(ROLES)}"
            elif name not in ("worker", "ps") and role.replicas.max > 1:
                yield f"roles.{name}.replicas", f"TensorFlow allows one {name}; make it 1"
        if all(name in roles for name in LEADERS):
            yield "roles.master", "a job has a chief or a master, not both; drop one"
        if not any(name in roles for name in TRAINERS):
            yield "roles", "nothing trains; add a worker or a chief"


def _has_coordinator(spec: JobSpec) -> bool:
    roles = spec.active_roles
    idle_workers = "worker" in roles and roles["worker"].command is None
    return any(name in roles for name in LEADERS) and ("ps" in roles or idle_workers)
