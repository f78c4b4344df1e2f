"""What a role's container is given from outside its image."""

from typing import Annotated, Self

from pydantic import model_validator

from jobs.spec.section import Section
from jobs.spec.values import Text, matching

# Container engines take a mount as one word, with its parts between colons or commas.
MountPath = Annotated[Text, matching(r'/[^:,"\n]{0,4000}', "an absolute path with no colon, comma or quote")]
ObjectName = Annotated[Text, matching(r"[a-z0-9][a-z0-9.-]{0,252}", "the name of a Kubernetes object")]


class Source(Section):
    """One of Kubernetes' Secrets or ConfigMaps."""

    secret: ObjectName | None = None
    config_map: ObjectName | None = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        kinds = [name for name in type(self).model_fields if name not in ("path", "read_only")]
        if sum(getattr(self, kind) is not None for kind in kinds) != 1:
            raise ValueError(f"give exactly one of {', '.join(kinds)}")
        return self


class Mount(Source):
    path: MountPath
    host_path: MountPath | None = None
    claim: ObjectName | None = None
    read_only: bool = False
