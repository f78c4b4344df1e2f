"""The command and environment that a replica is started with."""

import re
from collections.abc import Mapping

from jobs.frameworks import FRAMEWORKS
from jobs.frameworks.base import Variables
from jobs.gang import Gang, Member
from jobs.spec.errors import SpecError
from jobs.spec.schema import JobSpec
from jobs.spec.values import MAX_ARGUMENT_BYTES
from muster.protocol import Launch, Preparation

MAX_EXPANDED_BYTES = 2 << 20
_REFERENCE = re.compile(r"\$\$|\$\(([^()$]*)\)")


def launch(gang: Gang, member: Member) -> Launch:
    framework = FRAMEWORKS[gang.spec.framework]
    env, command = _expand_role(
        gang.spec, member.role, assigned_variables(gang, member), framework.defaults(gang, member)
    )
    return Launch(
        command=command, env=env, files=framework.files(gang, member), free_port=not framework.binds_held_port
    )


def assigned_variables(gang: Gang, member: Member) -> dict[str, str]:
    """Muster's and the framework's variables, which win over the role's `env`."""
    framework = FRAMEWORKS[gang.spec.framework]
    termination = gang.spec.termination
    own = {
        "MUSTER_JOB": gang.job,
        "MUSTER_ATTEMPT": gang.attempt,
        "MUSTER_ROLE": member.role,
        "MUSTER_INDEX": member.index,
        "MUSTER_RANK": member.rank,
        "MUSTER_WORLD_SIZE": gang.size,
        "MUSTER_NODE": member.node,
        "MUSTER_HOST": gang.host(member),
        "MUSTER_CLUSTER": gang.cluster_json,
        "MUSTER_CHECKPOINT_DIR": member.checkpoint_dir,
        "MUSTER_OUTPUT_DIR": member.output_dir,
        "MUSTER_AGREEMENT": gang.agreement,
        "MUSTER_ATTEMPT_TOKEN": gang.token,
        "MUSTER_TRAINERS": framework.trainers(gang),
        "MUSTER_SIGNAL": termination.signal,
        "MUSTER_GRACE": termination.grace,
        "MUSTER_RESTART_CODE": termination.restart_code,
        "CUDA_VISIBLE_DEVICES": ",".join(member.devices),
    }
    return _as_text({**own, **framework.environment(gang, member)})


def preparation(spec: JobSpec, role: str, folder: str) -> Preparation:
    """What an agent can check before the barrier: all that does not depend on the cluster spec."""
    env, command = _expand_role(spec, role, {}, {})
    path = env.get("PATH")
    known = command and "$(" not in command[0] and "$(" not in (path or "")
    return Preparation(
        folder=folder,
        code=spec.code,
        workdir=None if spec.code else spec.roles[role].workdir or spec.workdir,
        program=command[0] if known else None,
        path=path,
    )


def _as_text(variables: Variables) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}


def _expand_role(
    spec: JobSpec, name: str, assigned: Mapping[str, str], defaults: Variables
) -> tuple[dict[str, str], list[str]]:
    role = spec.roles[name]
    expander = _Expander({**_as_text(defaults), **assigned}, f"roles.{name}")
    for variable, value in role.env.items():
        if variable not in assigned:
            expander.variables[variable] = expander.expand(value)
    command = FRAMEWORKS[spec.framework].command(spec, name)
    return expander.variables, [expander.expand(word) for word in command]


class _Expander:
    """Kubernetes' rules: `$(NAME)` is replaced if NAME is defined by now, and `$$` is a plain `$`."""

    def __init__(self, variables: dict[str, str], path: str) -> None:
        self.variables = variables
        self.path = path
        self.budget = MAX_EXPANDED_BYTES

    def expand(self, text: str) -> str:
        expanded = _REFERENCE.sub(self._replace, text)
        if len(expanded) > MAX_ARGUMENT_BYTES:
            raise SpecError({self.path: "a $(NAME) expands to more than 128 KiB, which Linux cannot pass on"})
        return expanded

    def _replace(self, match: re.Match[str]) -> str:
        value = "$" if match[1] is None else self.variables.get(match[1], match[0])
        self.budget -= len(value)
        if self.budget < 0:
            raise SpecError({self.path: f"its $(NAME)s expand to more than {MAX_EXPANDED_BYTES >> 20} MiB"})
        return value
