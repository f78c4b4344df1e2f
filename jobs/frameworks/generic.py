from collections.abc import Iterator

from jobs.frameworks.base import Framework, launchers_of
from jobs.spec.schema import JobSpec


class Generic(Framework):
    """Any program. It finds its peers in MUSTER_CLUSTER, and succeeds when every replica does."""

    def problems(self, spec: JobSpec) -> Iterator[tuple[str, str]]:
        if "framework" in spec.model_fields_set:
            return
        for name, role in spec.active_roles.items():
            launchers = [each for each in launchers_of(spec, name) if each.name == "torchrun"]
            told_its_nodes = any("nnodes" in each.flags or each.hides_flags for each in launchers)
            if launchers and role.replicas.max > 1 and not (told_its_nodes or "PET_NNODES" in role.env):
                remedy = "add `framework: pytorch`, or `framework: generic` if that is meant"
                yield "framework", f"is missing, so under torchrun each {name} would train alone; {remedy}"
